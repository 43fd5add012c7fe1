#include "core/runtime/borrowed_device.h"

#include <ATen/Parallel.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "core/base/status.h"
#include "core/runtime/device_executor.h"
#include "core/runtime/executor_group.h"
#include "core/runtime/inference_scope.h"

namespace slideaug {
namespace {

class StreamEvent final : public DeviceEvent {
 public:
  explicit StreamEvent(c10::Device device) {
    if (device.is_cpu()) return;
    event_.emplace(device.type());
    event_->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }

  bool IsReached() const override { return !event_ || event_->query(); }
  void Wait() const override {
    if (event_) event_->synchronize();
  }

 private:
  std::optional<c10::Event> event_;
};

class ExecutorPool final : public BorrowedDevice {
 public:
  explicit ExecutorPool(c10::Device device) : device_(device) {}

  std::optional<int> GetGpuIndex() const override {
    return device_.is_cpu() ? std::nullopt : std::optional<int>(device_.index());
  }

  void RunWithExecutor(int thread_count, StreamChoice stream,
                       absl::FunctionRef<void(DeviceExecutor&)> function) override {
    if (!device_.is_cpu()) at::globalContext().lazyInitDevice(device_.type());
    const InferenceScope scope(device_, thread_count);
    Entry entry = TakeEntry();
    const absl::Cleanup return_entry = [&] {
      const absl::MutexLock lock(mutex_);
      idle_entries_.push_back(std::move(entry));
    };
    c10::OptionalStreamGuard stream_guard;
    if (stream == StreamChoice::kSeparate && !device_.is_cpu()) {
      if (!entry.stream) {
        entry.stream = c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_);
      }
      stream_guard.reset_stream(*entry.stream);
    }
    function(*entry.executor);
  }

  std::unique_ptr<DeviceEvent> RecordEvent() const override {
    return std::make_unique<StreamEvent>(device_);
  }

 private:
  struct Entry {
    std::unique_ptr<DeviceExecutor> executor;
    // Kept, because LibTorch caches memory separately for every stream that was used.
    std::optional<c10::Stream> stream;
  };

  Entry TakeEntry() {
    const absl::MutexLock lock(mutex_);
    if (idle_entries_.empty())
      return {std::make_unique<DeviceExecutor>(DeviceExecutor::Borrowed(), device_, group_)};
    Entry entry = std::move(idle_entries_.back());
    idle_entries_.pop_back();
    return entry;
  }

  const c10::Device device_;
  const std::shared_ptr<ExecutorGroup> group_ = std::make_shared<ExecutorGroup>();
  absl::Mutex mutex_;
  std::vector<Entry> idle_entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<BorrowedDevice>> BorrowedDevice::Create(const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const c10::Device device, ResolveDevice(name));
  return std::make_unique<ExecutorPool>(device);
}

int GetCurrentThreadParallelism() { return at::get_num_threads(); }

void RunOnLibTorchThreads(int64_t iteration_count, int thread_count,
                          absl::FunctionRef<void(int64_t)> body) {
  if (thread_count <= 1 || iteration_count <= 1) {
    for (int64_t index = 0; index < iteration_count; ++index) body(index);
    return;
  }
  // Not limited to `iteration_count`: OpenMP stops the threads that a smaller team leaves out.
#pragma omp parallel for schedule(dynamic) num_threads(thread_count)
  for (int64_t index = 0; index < iteration_count; ++index) body(index);
}

}  // namespace slideaug
