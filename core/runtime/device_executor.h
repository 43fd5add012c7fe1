#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace slideaug {

class ExecutorCache;
class ExecutorGroup;
class InferenceScope;

using TensorFunction = std::function<std::vector<at::Tensor>(std::span<const at::Tensor>)>;

// Identifies a CUDA graph. Equal keys must mean equal input shapes and equal work.
struct GraphKey {
  const void* function_id = nullptr;
  int64_t batch_size = 0;

  auto operator<=>(const GraphKey&) const = default;
};

// What one thread needs to run models: a share of the cores or a CUDA stream, and reusable memory.
class DeviceExecutor {
 public:
  struct Borrowed {};

  // Owns the calling thread: create, use and destroy it there. It sets a stream of its own and an
  // InferenceScope. The executors of one `group` release each other's cached memory when an
  // allocation fails.
  DeviceExecutor(c10::Device device, int thread_count,
                 std::shared_ptr<ExecutorGroup> group = nullptr);
  // Has no thread and no stream. One thread at a time uses it, within an InferenceScope for
  // `device`, and the work goes to that thread's current stream. It is never warmed up.
  DeviceExecutor(Borrowed, c10::Device device, std::shared_ptr<ExecutorGroup> group);
  ~DeviceExecutor();
  DeviceExecutor(const DeviceExecutor&) = delete;
  DeviceExecutor& operator=(const DeviceExecutor&) = delete;

  c10::Device device() const { return device_; }
  ExecutorGroup& group() const { return *group_; }

  // Whether a graph may be captured now. A capture makes a device-wide wait on another thread fail,
  // so a borrowed executor captures only on the main thread, where a training loop runs.
  bool may_capture_graphs() const;

  // Host memory that the device can read directly: pinned for a GPU.
  at::Tensor AllocateStagingTensor(at::IntArrayRef shape, at::ScalarType dtype) const;

  // Device memory for the next activation of a layer sequence, valid until the second call after
  // this one. On a CPU two buffers alternate, which avoids page faults on new memory.
  at::Tensor AllocateScratchTensor(at::IntArrayRef shape, at::ScalarType dtype);

  // Starts an asynchronous copy on this executor's stream.
  at::Tensor CopyToDevice(const at::Tensor& host_tensor) const;

  // Copies the tensors to the host and synchronises the stream.
  std::vector<at::Tensor> CopyToHost(std::vector<at::Tensor> tensors) const;

  // Waits for all work on this executor's stream. No effect on a CPU.
  void SynchronizeStream() const;

  // Captures `function` as a CUDA graph for inputs shaped like `inputs`. Call it only during
  // warm-up, when nothing else uses the device. `function` must own the tensors that it reads and
  // must not synchronise. No effect on a CPU, or if the graph does not fit in memory.
  void CaptureGraph(const GraphKey& key, std::span<const at::Tensor> inputs,
                    const TensorFunction& function);

  // Replays the graph captured for `key`, or calls `function` if there is none. Inputs and outputs
  // are on the device. The outputs are valid until the next RunGraph call.
  std::vector<at::Tensor> RunGraph(const GraphKey& key, std::span<const at::Tensor> inputs,
                                   const TensorFunction& function);

  // Calls `run_batch(first_index, count)` on consecutive ranges that cover [0, item_count). When a
  // call runs out of memory, it is repeated with half the items, so `run_batch` must not modify its
  // inputs before its last allocation. The reduced size is remembered for `model_id`, in units of
  // `item_cost`, and doubles again after a run of successes. Throws std::bad_alloc if a single item
  // does not fit.
  void RunWithOomRetry(const void* model_id, int64_t item_count, int64_t item_cost,
                       absl::FunctionRef<void(int64_t first_index, int64_t count)> run_batch);

  // Not OK once a batch has left the device unusable. CUDA errors last until the process exits.
  const absl::Status& device_status() const { return device_status_; }

 private:
  struct BatchLimit {
    int64_t max_cost = INT64_MAX;
    int success_count = 0;
  };

  // Returns false if `run_batch` ran out of memory, and rethrows other exceptions.
  bool TryRunBatch(absl::FunctionRef<void()> run_batch);

  c10::Device device_;
  std::unique_ptr<InferenceScope> scope_;  // Null if borrowed.
  c10::OptionalStreamGuard stream_guard_;
  std::shared_ptr<ExecutorGroup> group_;
  std::shared_ptr<ExecutorCache> cache_;
  std::map<const void*, BatchLimit> batch_limits_;
  absl::Status device_status_;
};

}  // namespace slideaug
