#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <utility>

#include "core/base/status.h"
#include "core/engine/inline_call.h"

// The transition from Python to the engine: the GIL, signals, errors and forks.

namespace slideaug {

// Makes fork() wait until no CallScope is inside the engine, so that a child inherits no locked
// mutex and no partial initialisation. Call it once.
void InstallForkHandlers();

// Raises slideaug.Error. Requires the GIL.
[[noreturn]] void RaiseError(const absl::Status& status);

// Releases the GIL, and delays forks.
class CallScope {
 public:
  CallScope();
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

  // `requested_count`, or if that is 0, the thread's count in PyTorch. Always 1 after a fork, which
  // leaves GNU OpenMP waiting for threads that no longer exist.
  static int ChooseThreadCount(int requested_count);

  // Runs Python's signal handlers and lets a fork proceed. Stores what Python raises in `error`.
  static absl::Status CheckCancellation(std::exception_ptr& error);

 private:
  nanobind::gil_scoped_release gil_release_;
};

inline void GetValueOrRaise(const absl::Status& status) {
  if (!status.ok()) RaiseError(status);
}

template <typename T>
T GetValueOrRaise(absl::StatusOr<T> result) {
  if (!result.ok()) RaiseError(result.status());
  return *std::move(result);
}

// Calls `body(InlineCallOptions)` within a CallScope, and applies GetValueOrRaise.
template <typename Body>
auto CallEngine(int requested_thread_count, const Body& body) {
  std::exception_ptr python_error;
  auto result = [&] {
    const CallScope scope;
    const auto check_cancellation = [&] { return CallScope::CheckCancellation(python_error); };
    return ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
      return body(InlineCallOptions{CallScope::ChooseThreadCount(requested_thread_count),
                                    check_cancellation});
    });
  }();
  if (python_error) std::rethrow_exception(python_error);
  return GetValueOrRaise(std::move(result));  // NOLINT(performance-move-const-arg): for a Status
}

}  // namespace slideaug
