#pragma once

#include <deque>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "core/models/model.h"
#include "core/runtime/borrowed_device.h"

namespace slideaug {

// The tasks whose calls returned before the device had finished. It postprocesses them later, and
// reports each of their errors once. Thread-safe.
class DeferredTasks {
 public:
  struct Entry {
    std::unique_ptr<DeviceEvent> event;  // Follows the task's work.
    std::unique_ptr<Task> task;
    // These identify the call in an error.
    ModelKind kind = ModelKind::kDenoiser;
    Randomness randomness;
  };

  void Add(Entry entry);

  // Completes the tasks that the device has finished, up to the first error. It waits only if the
  // caller is hundreds of calls ahead of the device.
  absl::Status CompleteFinishedTasks();

  // Waits for all tasks. The error is the first one, with the number of the others.
  absl::Status CompleteAllTasks();

 private:
  absl::Status CompleteOldestTask() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace slideaug
