#include "core/runtime/device_executor.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <re2/re2.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/status.h"
#include "core/runtime/aten.h"
#include "core/runtime/executor_group.h"
#include "core/runtime/graph_cache.h"
#include "core/runtime/inference_scope.h"

namespace slideaug {
namespace {

// Consecutive successful batches after which a reduced batch size doubles.
constexpr int kSuccessCountBeforeGrowth = 64;

// LibTorch on a CPU, cuBLAS, cuDNN, oneDNN and OpenCV have no exception type for this.
bool IsOutOfMemoryError(const std::exception& error) {
  static const RE2 pattern(
      "(?i)bad_alloc|out.of.memory|allocate memory|insufficient memory|ALLOC(ATION)?_FAILED");
  return RE2::PartialMatch(error.what(), pattern);
}

}  // namespace

DeviceExecutor::DeviceExecutor(c10::Device device, int thread_count,
                               std::shared_ptr<ExecutorGroup> group)
    : DeviceExecutor(Borrowed(), device, std::move(group)) {
  scope_ = std::make_unique<InferenceScope>(device, thread_count);
  if (device.is_cuda()) {
    at::empty({1}, at::TensorOptions(device));  // Initialises CUDA.
    stream_guard_.reset_stream(
        c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
  }
}

DeviceExecutor::DeviceExecutor(Borrowed /*tag*/, c10::Device device,
                               std::shared_ptr<ExecutorGroup> group)
    : device_(device),
      group_(group ? std::move(group) : std::make_shared<ExecutorGroup>()),
      cache_(group_->CreateCache()) {}

DeviceExecutor::~DeviceExecutor() = default;

bool DeviceExecutor::may_capture_graphs() const {
  // glibc 2.28 has no gettid.
  return device_.is_cuda() && (scope_ != nullptr || syscall(SYS_gettid) == getpid());
}

at::Tensor DeviceExecutor::AllocateStagingTensor(at::IntArrayRef shape,
                                                 at::ScalarType dtype) const {
  return at::empty(shape, at::TensorOptions(dtype).pinned_memory(device_.is_cuda()));
}

at::Tensor DeviceExecutor::AllocateScratchTensor(at::IntArrayRef shape, at::ScalarType dtype) {
  // LibTorch's GPU allocator already reuses freed blocks.
  if (device_.is_cuda()) return at::empty(shape, at::TensorOptions(device_).dtype(dtype));
  const int64_t byte_count =
      c10::multiply_integers(shape) * static_cast<int64_t>(at::elementSize(dtype));
  at::Tensor buffer;
  {
    const absl::MutexLock lock(cache_->mutex);
    buffer = std::exchange(cache_->scratch_buffers[1], std::move(cache_->scratch_buffers[0]));
  }
  if (!buffer.defined() || buffer.numel() < byte_count) {
    buffer.reset();
    buffer = at::empty({byte_count}, at::kByte);
  }
  const absl::MutexLock lock(cache_->mutex);
  cache_->scratch_buffers[0] = buffer;
  return buffer.narrow(0, 0, byte_count).view(dtype).view(shape);
}

at::Tensor DeviceExecutor::CopyToDevice(const at::Tensor& host_tensor) const {
  return host_tensor.to(device_, host_tensor.scalar_type(), /*non_blocking=*/true);
}

std::vector<at::Tensor> DeviceExecutor::CopyToHost(std::vector<at::Tensor> tensors) const {
  if (device_.is_cpu()) return tensors;
  for (at::Tensor& tensor : tensors) {
    tensor = AllocateStagingTensor(tensor.sizes(), tensor.scalar_type())
                 .copy_(tensor, /*non_blocking=*/true);
  }
  SynchronizeStream();
  return tensors;
}

void DeviceExecutor::SynchronizeStream() const {
  if (device_.is_cpu()) return;
  c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).synchronize();
}

void DeviceExecutor::CaptureGraph([[maybe_unused]] const GraphKey& key,
                                  [[maybe_unused]] std::span<const at::Tensor> inputs,
                                  [[maybe_unused]] const TensorFunction& function) {
#ifdef SLIDEAUG_CUDA
  if (!device_.is_cuda()) return;
  std::shared_ptr<GraphCache> graphs;
  {
    const absl::MutexLock lock(cache_->mutex);
    if (!cache_->graphs) cache_->graphs = CreateCudaGraphCache(device_);
    graphs = cache_->graphs;
  }
  TryRunBatch([&] { graphs->CaptureGraph(key, inputs, function); });
#endif
}

std::vector<at::Tensor> DeviceExecutor::RunGraph(const GraphKey& key,
                                                 std::span<const at::Tensor> inputs,
                                                 const TensorFunction& function) {
  std::shared_ptr<GraphCache> graphs;
  {
    const absl::MutexLock lock(cache_->mutex);
    graphs = cache_->graphs;
  }
  std::optional<std::vector<at::Tensor>> outputs;
  if (graphs) outputs = graphs->ReplayGraph(key, inputs);
  return outputs ? *std::move(outputs) : function(inputs);
}

void DeviceExecutor::RunWithOomRetry(const void* model_id, int64_t item_count, int64_t item_cost,
                                     absl::FunctionRef<void(int64_t, int64_t)> run_batch) {
  BatchLimit& limit = batch_limits_[model_id];
  bool released_scratch = false;
  for (int64_t first_index = 0; first_index < item_count;) {
    const int64_t count =
        std::clamp<int64_t>(limit.max_cost / item_cost, 1, item_count - first_index);
    if (TryRunBatch([&] { run_batch(first_index, count); })) {
      first_index += count;
      if (limit.max_cost <= INT64_MAX / 2 && ++limit.success_count == kSuccessCountBeforeGrowth)
        limit = {.max_cost = 2 * limit.max_cost};
      continue;
    }
    group_->ReleaseScratchBuffers();
    const bool is_first_failure = !std::exchange(released_scratch, true);
    if (count > 1) {
      limit = {.max_cost = count / 2 * item_cost};
    } else if (!is_first_failure && !group_->ReleaseGraphs()) {
      // Graphs are released last, because the models then run eagerly until the process exits.
      throw std::bad_alloc();
    }
  }
}

bool DeviceExecutor::TryRunBatch(absl::FunctionRef<void()> run_batch) {
  try {
    run_batch();
    return true;
  } catch (const std::exception& error) {
    // Also waits for the batch's copies, whose buffers the caller is about to release.
    const absl::Status status = ConvertExceptionsToStatus(absl::StatusCode::kUnavailable, [&] {
      SynchronizeStream();
      if (!IsOutOfMemoryError(error)) CopyToHost({at::ones({1}, at::TensorOptions(device_))});
      return absl::OkStatus();
    });
    device_status_.Update(status);
    if (status.ok() && IsOutOfMemoryError(error)) return false;
    throw;
  }
}

}  // namespace slideaug
