#include "client/cpp/proxy_errors.h"

#include <gtest/gtest.h>

#include "core/base/retry.h"

namespace slideaug {
namespace {

// gRPC gives this status for about one in 4,000 streams that a proxy ends with HTTP status 503.
TEST(ProxyErrorsTest, InterruptedWriteIsRetryable) {
  const absl::Status status = ClassifyProxyError(absl::UnknownError(
      "Error in HTTP transport completing operation: send_trailing_metadata_finished "
      "write_state=WRITING refs=0 flags=1 (Pending writes failed due to stream closure)"));
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_TRUE(GetRetryDelay(status).has_value());
}

TEST(ProxyErrorsTest, OtherUnknownErrorIsUnchanged) {
  const absl::Status status = absl::UnknownError("Received http2 header with status: 500");
  EXPECT_EQ(ClassifyProxyError(status), status);
}

}  // namespace
}  // namespace slideaug
