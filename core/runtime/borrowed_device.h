#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

// Runs work on the threads and streams of a program that embeds the engine.

namespace slideaug {

class DeviceExecutor;

// A position in a stream. On a CPU it has always been reached. A device error is thrown.
class DeviceEvent {
 public:
  virtual ~DeviceEvent() = default;
  virtual bool IsReached() const = 0;
  virtual void Wait() const = 0;
};

// A device with a pool of borrowed executors, which grows to the largest number of concurrent
// calls. Creating it allocates nothing on the device. Thread-safe.
class BorrowedDevice {
 public:
  enum class StreamChoice : uint8_t {
    kCurrent,  // Ordered with the caller's own work.
    kSeparate  // For input in host memory, so that a wait does not include the caller's work.
  };

  // Accepts the names of ResolveDevice.
  static absl::StatusOr<std::unique_ptr<BorrowedDevice>> Create(const std::string& name);
  virtual ~BorrowedDevice() = default;

  virtual std::optional<int> GetGpuIndex() const = 0;  // Nullopt for a CPU.

  // Calls `function` on this thread, within an InferenceScope.
  virtual void RunWithExecutor(int thread_count, StreamChoice stream,
                               absl::FunctionRef<void(DeviceExecutor&)> function) = 0;

  // Marks the end of the work that this thread's current stream has now.
  virtual std::unique_ptr<DeviceEvent> RecordEvent() const = 0;
};

// The number of threads that the LibTorch calls of this thread use.
int GetCurrentThreadParallelism();

// Calls `body` for each index in [0, iteration_count) on the OpenMP threads that LibTorch uses, so
// that no second pool competes with them. With one thread or one iteration it does not use OpenMP.
// `body` must not throw.
void RunOnLibTorchThreads(int64_t iteration_count, int thread_count,
                          absl::FunctionRef<void(int64_t)> body);

}  // namespace slideaug
