#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

namespace slideaug {

// Key of the status payload that holds the retry delay.
inline constexpr std::string_view kRetryPayload = "slideaug/retry-after";

// Marks `status` as retryable after `delay`, on any replica. The server sends the delay as gRPC's
// retry pushback metadata.
inline absl::Status MarkRetryable(absl::Status status,
                                  absl::Duration delay = absl::ZeroDuration()) {
  status.SetPayload(kRetryPayload, absl::Cord(absl::FormatDuration(delay)));
  return status;
}

// Returns nullopt if `status` is not retryable.
inline std::optional<absl::Duration> GetRetryDelay(const absl::Status& status) {
  const std::optional<absl::Cord> payload = status.GetPayload(kRetryPayload);
  absl::Duration delay;
  if (payload && absl::ParseDuration(std::string(*payload), &delay)) return delay;
  return std::nullopt;
}

// A retryable RESOURCE_EXHAUSTED error.
inline absl::Status MakeOverloadError(std::string_view reason) {
  return MarkRetryable(absl::ResourceExhaustedError(absl::StrCat(reason, "; retry later")),
                       absl::Milliseconds(200));
}

}  // namespace slideaug
