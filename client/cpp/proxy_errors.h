#pragma once

#include "absl/status/status.h"

// Errors that a proxy reports as an HTTP status or by resetting the stream. gRPC converts both to
// status codes. The Python client has the same rules in _proxy_errors.py.

namespace slideaug {

// nginx cannot send a 413 once the server has accepted a stream, and resets the stream instead. It
// also does so when it loses the server, but then not on this many consecutive attempts.
inline constexpr int kMaxResetsWithoutResult = 5;

// Marks a stream reset or an interrupted write as retryable, and names the remedy for a 413 or for
// padded frames. Other errors are unchanged.
absl::Status ClassifyProxyError(const absl::Status& status);

// The final error after kMaxResetsWithoutResult resets, the last of which is `status`.
absl::Status MakeRepeatedResetError(const absl::Status& status);

}  // namespace slideaug
