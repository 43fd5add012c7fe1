#pragma once

#include <optional>
#include <stop_token>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "client/cpp/client.h"
#include "core/api/requests.h"
#include "core/base/random.h"

namespace slideaug {

// The state of one logical call across its attempts, each of which is one stream. Results do not
// depend on the replica, so an attempt resumes at the first missing result. Not thread-safe; other
// threads cancel the call through `stop_token`.
class RetryState {
 public:
  explicit RetryState(const ClientOptions& options, std::stop_token stop_token = {})
      : retry_timeout_(options.retry_for),
        deadline_(absl::Now() + options.deadline),
        stop_token_(std::move(stop_token)) {}

  // Runs `attempt`, with exponential backoff, until it succeeds, returns a non-retryable error, or
  // has produced no result for ClientOptions::retry_for.
  absl::Status RunAttempts(absl::FunctionRef<absl::Status()> attempt);

  // Stores the first attempt's Accepted message, and requires the same file in later ones.
  absl::Status RecordAcceptance(v1::Accepted accepted);

  // Resets the backoff and the retry timeout. Call it for each result.
  void RecordProgress() {
    failure_count_ = 0;
    is_accepted_without_result_ = false;
  }

  // Makes the current attempt's error final, even if it has a retry delay. A sink may return the
  // retryable error of a single tile, and resuming the stream would then silently skip that tile.
  void AbortRetries() { aborted_ = true; }

  absl::Time deadline() const { return deadline_; }
  const std::stop_token& stop_token() const { return stop_token_; }
  bool is_retry() const { return failure_count_ > 0; }
  bool is_aborted() const { return aborted_; }

  // Requires a previous call to RecordAcceptance.
  const v1::Accepted& accepted() const { return *accepted_; }

 private:
  const absl::Duration retry_timeout_;
  const absl::Time deadline_;
  const std::stop_token stop_token_;
  int failure_count_ = 0;                    // Consecutive failed attempts since the last result.
  bool is_accepted_without_result_ = false;  // Of the current attempt.
  bool aborted_ = false;
  std::optional<v1::Accepted> accepted_;
};

// Generates a missing seed on the client, so that all streams of a call use the same seed.
inline void EnsureSeed(Randomness& randomness) {
  if (!randomness.seed) randomness.seed = GenerateSeed();
}

}  // namespace slideaug
