#include "client/cpp/proxy_errors.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "core/base/retry.h"

namespace slideaug {
namespace {

constexpr std::string_view kBodySizeRemedy =
    "remove its request size limit (nginx: client_max_body_size 0)";

}  // namespace

// gRPC exposes the HTTP status and the reset only in the message.
absl::Status ClassifyProxyError(const absl::Status& status) {
  if (status.message().contains("header with status: 413")) {
    return {status.code(),
            absl::StrCat("a proxy rejected the request as too large (HTTP status 413); ",
                         kBodySizeRemedy)};
  }
  if (status.message().contains("unsupported data flags: 0x08")) {
    return absl::InternalError(
        "a proxy sends padded HTTP/2 frames, which gRPC's default transport cannot parse; set the "
        "environment variable GRPC_EXPERIMENTS=ph2_client");
  }
  // If the peer closes the stream during a write, gRPC can report the failed write instead of the
  // peer's status. The next attempt gets that status.
  if (absl::IsUnknown(status) &&
      status.message().starts_with("Error in HTTP transport completing operation"))
    return MarkRetryable(absl::UnavailableError(status.message()));
  const bool is_transient = absl::IsInternal(status) || absl::IsResourceExhausted(status);
  return is_transient && status.message().contains("RST_STREAM") ? MarkRetryable(status) : status;
}

absl::Status MakeRepeatedResetError(const absl::Status& status) {
  return {status.code(),
          absl::StrCat(status.message(), " on ", kMaxResetsWithoutResult,
                       " consecutive streams that the server had accepted; a proxy does this if a "
                       "request is too large (HTTP status 413); ",
                       kBodySizeRemedy, ", and check its timeouts (nginx: grpc_read_timeout)")};
}

}  // namespace slideaug
