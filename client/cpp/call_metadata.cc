#include "client/cpp/call_metadata.h"

#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "client/cpp/proxy_errors.h"
#include "core/base/random.h"
#include "core/base/retry.h"
#include "core/base/status.h"
#include "proto/convert.h"
#include "proto/transport.h"

namespace slideaug {
namespace {

// Returns an empty string if `key` is absent.
std::string GetTrailingMetadata(const grpc::ClientContext& context, const char* key) {
  const auto& metadata = context.GetServerTrailingMetadata();
  const auto entry = metadata.find(key);
  return entry == metadata.end() ? "" : std::string(entry->second.data(), entry->second.size());
}

// A forked child inherits the random prefix, so the process ID is appended.
std::string GetCallerId() {
  static const uint64_t kPrefix = GenerateSeed();
  return absl::StrFormat("%016x%016x", kPrefix, getpid());
}

}  // namespace

void AddCallMetadata(const std::string& token, grpc::ClientContext& context) {
  context.AddMetadata(kCallerMetadataKey, GetCallerId());
  if (token.empty()) return;
  // gRPC aborts the process on non-printable metadata. Servers accept only printable tokens, so a
  // placeholder produces the same UNAUTHENTICATED error as the original would.
  const bool is_printable = std::ranges::all_of(token, absl::ascii_isgraph);
  context.AddMetadata("authorization", "Bearer " + (is_printable ? token : "unprintable"));
}

absl::Status ClassifyGrpcStatus(const grpc::Status& grpc_status,
                                const grpc::ClientContext& context) {
  absl::Status status = FromGrpcStatus(grpc_status);
  if (status.ok()) return status;
  if (uint32_t retry_delay_ms = 0;
      absl::SimpleAtoi(GetTrailingMetadata(context, kRetryDelayMetadataKey), &retry_delay_ms))
    return MarkRetryable(status, absl::Milliseconds(retry_delay_ms));
  const std::string request_id = GetTrailingMetadata(context, kRequestIdMetadataKey);
  if (request_id.empty()) status = ClassifyProxyError(status);  // The server did not send it.
  // Certificate verification errors are not retryable.
  if (absl::IsUnavailable(status) && absl::StrContainsIgnoreCase(status.message(), "certificate"))
    return status;
  // CANCELLED means that the server terminated the stream, for example during shutdown.
  if (absl::IsUnavailable(status) || absl::IsCancelled(status))
    return MarkRetryable(absl::UnavailableError(status.message()));
  if (absl::IsInternal(status) && !request_id.empty())
    return AnnotateStatus("request " + request_id, status);
  return status;
}

bool IsStatusFromServer(const grpc::ClientContext& context) {
  return !GetTrailingMetadata(context, kRequestIdMetadataKey).empty();
}

}  // namespace slideaug
