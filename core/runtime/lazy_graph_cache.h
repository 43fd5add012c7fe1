#pragma once

#include <c10/core/Event.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "core/runtime/graph_cache.h"

namespace slideaug {

// Identifies the work of a TensorFunction, apart from the shapes and types of its inputs.
struct FunctionKey {
  // Returns a key whose `network_id` no other key of this process has had. An address would be
  // reused after its network is destroyed.
  static FunctionKey Create();

  uint64_t network_id = 0;
  double variant = 0;  // A constant that the function passes to its kernels.

  auto operator<=>(const FunctionKey&) const = default;
};

// Captures the functions of one device as graphs when their input shapes recur. All executors share
// it, so the activations of every graph take the memory of the largest one. Thread-safe.
class LazyGraphCache {
 public:
  static constexpr int kMaxGraphCount = 32;
  // No graph is added once the graphs take this much memory.
  static constexpr int64_t kMaxByteCount = int64_t{1} << 30;

  LazyGraphCache(c10::Device device, std::shared_ptr<GraphCache> graphs);
  // Waits for the last replay.
  ~LazyGraphCache();
  LazyGraphCache(const LazyGraphCache&) = delete;
  LazyGraphCache& operator=(const LazyGraphCache&) = delete;

  // Returns function(inputs) on the current stream, without waiting for the device. The second call
  // with `may_capture` for the same key and shapes also captures a graph. Later calls replay it,
  // once it has reproduced that call's result bit for bit; otherwise they keep calling `function`.
  //
  // `function` must not synchronise, read host memory, modify its inputs or keep a tensor. Its
  // weights must not change or move while `key` is in use.
  std::vector<at::Tensor> RunFunction(const FunctionKey& key, std::span<const at::Tensor> inputs,
                                      const TensorFunction& function, bool may_capture);

 private:
  enum class State : uint8_t { kNew, kRequested, kUnverified, kVerified, kRejected };

  struct Entry {
    State state = State::kNew;
    at::Tensor is_replay_equal;  // On the host. Valid once `comparison_event` has completed.
    std::optional<c10::Event> comparison_event;
  };

  // The last element lists the type, rank and sizes of each input.
  using EntryKey = std::tuple<FunctionKey, std::vector<int64_t>>;

  Entry& UpdateEntry(const EntryKey& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CaptureAndCompare(Entry& entry, std::span<const at::Tensor> inputs,
                         const TensorFunction& function, std::span<const at::Tensor> eager_outputs)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<at::Tensor> ReplayGraph(const Entry& entry, std::span<const at::Tensor> inputs,
                                      const TensorFunction* function_to_capture = nullptr)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns nullopt on a CPU.
  std::optional<c10::Event> RecordEvent() const;

  const c10::Device device_;
  absl::Mutex mutex_;
  const std::shared_ptr<GraphCache> graphs_ ABSL_PT_GUARDED_BY(mutex_);
  std::map<EntryKey, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  int capture_count_ ABSL_GUARDED_BY(mutex_) = 0;
  // Orders the replays of different streams, which share memory.
  std::optional<c10::Event> last_replay_event_ ABSL_GUARDED_BY(mutex_);
};

// Calls LazyGraphCache::RunFunction on the cache of the executor's group, or `function` on a CPU.
std::vector<at::Tensor> RunWithLazyGraph(DeviceExecutor& executor, const FunctionKey& key,
                                         std::span<const at::Tensor> inputs,
                                         const TensorFunction& function);

}  // namespace slideaug
