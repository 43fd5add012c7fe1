#include "client/cpp/retry_state.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/synchronization/notification.h"
#include "client/cpp/proxy_errors.h"
#include "core/base/retry.h"

namespace slideaug {
namespace {

constexpr absl::Duration kMinBackoff = absl::Milliseconds(10);
constexpr absl::Duration kMaxBackoff = absl::Seconds(2);
constexpr int kMaxBackoffExponent = 10;
constexpr int kWarningFailureCount = 8;

absl::Duration ComputeBackoff(absl::Duration retry_delay, int failure_count) {
  const absl::Duration backoff =
      std::max(retry_delay, kMinBackoff) * (1 << std::min(failure_count, kMaxBackoffExponent));
  // Jitter in [1, 1.5) keeps the clients of a failed replica from reconnecting simultaneously.
  const double jitter = 1 + static_cast<double>(GenerateSeed() % 1000) / 2000;
  return std::min(backoff, kMaxBackoff) * jitter;
}

void SleepUnlessStopped(absl::Duration duration, const std::stop_token& stop_token) {
  absl::Notification stopped;
  const std::stop_callback on_stop(stop_token, [&] { stopped.Notify(); });
  stopped.WaitForNotificationWithTimeout(duration);
}

}  // namespace

absl::Status RetryState::RunAttempts(absl::FunctionRef<absl::Status()> attempt) {
  absl::Time retry_deadline;
  int reset_count = 0;
  while (!stop_token_.stop_requested()) {
    is_accepted_without_result_ = false;
    absl::Status status = attempt();
    const std::optional<absl::Duration> retry_delay = GetRetryDelay(status);
    if (!retry_delay || aborted_) return status;
    status.ErasePayload(kRetryPayload);
    reset_count = is_accepted_without_result_ && absl::IsInternal(status) ? reset_count + 1 : 0;
    if (reset_count == kMaxResetsWithoutResult) return MakeRepeatedResetError(status);
    if (failure_count_ == 0) retry_deadline = std::min(deadline_, absl::Now() + retry_timeout_);
    if (absl::Now() >= retry_deadline) return status;
    if (failure_count_ == kWarningFailureCount)
      LOG_EVERY_N_SEC(WARNING, 30) << "waiting for the server: " << status.message();
    const absl::Duration backoff = ComputeBackoff(*retry_delay, failure_count_++);
    SleepUnlessStopped(std::min(backoff, retry_deadline - absl::Now()), stop_token_);
  }
  return absl::CancelledError("the call was cancelled by the client");
}

absl::Status RetryState::RecordAcceptance(v1::Accepted accepted) {
  is_accepted_without_result_ = true;
  if (!accepted_) {
    accepted_ = std::move(accepted);
  } else if (accepted_->contents().SerializeAsString() != accepted.contents().SerializeAsString()) {
    return absl::FailedPreconditionError(
        "replicas have different files at the requested path, or the file changed during the call; "
        "their results cannot be combined");
  }
  return absl::OkStatus();
}

}  // namespace slideaug
