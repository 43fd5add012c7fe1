#include "core/runtime/lazy_graph_cache.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <ranges>

#include "absl/log/log.h"
#include "core/base/status.h"
#include "core/runtime/aten.h"
#include "core/runtime/executor_group.h"

namespace slideaug {
namespace {

// Bounds the entries of shapes that do not recur.
constexpr size_t kMaxEntryCount = 1024;

std::vector<int64_t> DescribeShapes(std::span<const at::Tensor> inputs) {
  std::vector<int64_t> description;
  for (const at::Tensor& input : inputs) {
    description.push_back(static_cast<int64_t>(input.scalar_type()));
    description.push_back(input.dim());
    description.append_range(input.sizes());
  }
  return description;
}

// Compares bytes, so that NaN equals itself. Returns a bool scalar on the tensors' device.
at::Tensor AreBitwiseEqual(std::span<const at::Tensor> a, std::span<const at::Tensor> b) {
  const auto view_bytes = [](const at::Tensor& tensor) {
    return tensor.contiguous().view({-1}).view(at::kByte);
  };
  std::vector<at::Tensor> results;
  for (const auto& [x, y] : std::views::zip(a, b))
    results.push_back(view_bytes(x).eq(view_bytes(y)).all());
  return at::stack(results).all();
}

c10::Stream GetCurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

FunctionKey FunctionKey::Create() {
  static std::atomic<uint64_t> next_network_id = 1;
  return {.network_id = next_network_id++};
}

LazyGraphCache::LazyGraphCache(c10::Device device, std::shared_ptr<GraphCache> graphs)
    : device_(device), graphs_(std::move(graphs)) {}

LazyGraphCache::~LazyGraphCache() {
  // An error means that the device has failed, and then nothing runs on it.
  ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
    const absl::MutexLock lock(mutex_);
    if (last_replay_event_) last_replay_event_->synchronize();
    return absl::OkStatus();
  }).IgnoreError();
}

std::vector<at::Tensor> LazyGraphCache::RunFunction(const FunctionKey& key,
                                                    std::span<const at::Tensor> inputs,
                                                    const TensorFunction& function,
                                                    bool may_capture) {
  const EntryKey entry_key(key, DescribeShapes(inputs));
  {
    const absl::MutexLock lock(mutex_);
    if (!graphs_->CanUseCurrentStream()) {
      may_capture = false;
    } else if (const Entry& entry = UpdateEntry(entry_key); entry.state == State::kVerified) {
      return ReplayGraph(entry, inputs);
    }
  }
  std::vector<at::Tensor> outputs = function(inputs);
  if (!may_capture) return outputs;

  const absl::MutexLock lock(mutex_);
  Entry& entry = UpdateEntry(entry_key);
  if (entry.state == State::kNew) {
    entry.state = State::kRequested;
  } else if (entry.state == State::kRequested && capture_count_ < kMaxGraphCount &&
             graphs_->GetByteCount() < kMaxByteCount) {
    CaptureAndCompare(entry, inputs, function, outputs);
  }
  return outputs;
}

LazyGraphCache::Entry& LazyGraphCache::UpdateEntry(const EntryKey& key) {
  if (entries_.size() >= kMaxEntryCount)
    std::erase_if(entries_,
                  [](const auto& item) { return item.second.state <= State::kRequested; });
  Entry& entry = entries_[key];
  if (entry.state != State::kUnverified) return entry;
  if (entry.comparison_event && !entry.comparison_event->query()) return entry;
  entry.state = *entry.is_replay_equal.const_data_ptr<bool>() ? State::kVerified : State::kRejected;
  LOG_IF(WARNING, entry.state == State::kRejected)
      << "a CUDA graph did not reproduce its network's result; that input shape runs eagerly";
  return entry;
}

void LazyGraphCache::CaptureAndCompare(Entry& entry, std::span<const at::Tensor> inputs,
                                       const TensorFunction& function,
                                       std::span<const at::Tensor> eager_outputs) {
  ++capture_count_;
  const absl::Status status = ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
    const at::Tensor is_equal =
        AreBitwiseEqual(ReplayGraph(entry, inputs, &function), eager_outputs);
    entry.is_replay_equal =
        at::empty({}, at::TensorOptions(at::kBool).pinned_memory(device_.is_cuda()))
            .copy_(is_equal, /*non_blocking=*/true);
    entry.comparison_event = RecordEvent();
    return absl::OkStatus();
  });
  entry.state = status.ok() ? State::kUnverified : State::kRejected;
  LOG_IF(WARNING, !status.ok()) << "cannot capture a CUDA graph; that input shape runs eagerly: "
                                << status.message();
}

std::vector<at::Tensor> LazyGraphCache::ReplayGraph(const Entry& entry,
                                                    std::span<const at::Tensor> inputs,
                                                    const TensorFunction* function_to_capture) {
  if (last_replay_event_) last_replay_event_->block(GetCurrentStream(device_));
  std::vector<at::Tensor> outputs;
  try {
    const GraphKey key{.function_id = &entry};
    if (function_to_capture != nullptr) graphs_->CaptureGraph(key, inputs, *function_to_capture);
    outputs = graphs_->ReplayGraph(key, inputs).value();
    for (at::Tensor& output : outputs) output = output.clone();
  } catch (const std::exception&) {
    last_replay_event_ = RecordEvent();  // Part of the work may have been queued.
    throw;
  }
  last_replay_event_ = RecordEvent();
  return outputs;
}

std::optional<c10::Event> LazyGraphCache::RecordEvent() const {
  if (device_.is_cpu()) return std::nullopt;
  c10::Event event(device_.type());
  event.record(GetCurrentStream(device_));
  return event;
}

std::vector<at::Tensor> RunWithLazyGraph([[maybe_unused]] DeviceExecutor& executor,
                                         [[maybe_unused]] const FunctionKey& key,
                                         std::span<const at::Tensor> inputs,
                                         const TensorFunction& function) {
#ifdef SLIDEAUG_CUDA
  if (const c10::Device device = executor.device(); device.is_cuda()) {
    const std::shared_ptr<LazyGraphCache> cache = executor.group().GetLazyGraphs(
        [&] { return std::make_shared<LazyGraphCache>(device, CreateCudaGraphCache(device)); });
    if (cache) return cache->RunFunction(key, inputs, function, executor.may_capture_graphs());
  }
#endif
  return function(inputs);
}

}  // namespace slideaug
