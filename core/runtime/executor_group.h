#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

namespace slideaug {

class GraphCache;
class LazyGraphCache;

// The memory that one executor keeps between batches. Another thread may drop these references at
// any time, because a running batch holds its own.
class ExecutorCache {
 public:
  absl::Mutex mutex;
  std::array<at::Tensor, 2> scratch_buffers ABSL_GUARDED_BY(mutex);
  std::shared_ptr<GraphCache> graphs ABSL_GUARDED_BY(mutex);
};

// The executors that allocate from one device. Thread-safe.
class ExecutorGroup {
 public:
  std::shared_ptr<ExecutorCache> CreateCache() {
    const absl::MutexLock lock(mutex_);
    std::erase_if(caches_, std::mem_fn(&std::weak_ptr<ExecutorCache>::expired));
    auto cache = std::make_shared<ExecutorCache>();
    caches_.push_back(cache);
    return cache;
  }

  // Returns the graphs that all executors share, or null after ReleaseGraphs.
  std::shared_ptr<LazyGraphCache> GetLazyGraphs(
      absl::FunctionRef<std::shared_ptr<LazyGraphCache>()> create) {
    const absl::MutexLock lock(mutex_);
    if (!lazy_graphs_ && !are_graphs_released_) lazy_graphs_ = create();
    return lazy_graphs_;
  }

  void ReleaseScratchBuffers() {
    for (const std::shared_ptr<ExecutorCache>& cache : ListCaches()) {
      const absl::MutexLock cache_lock(cache->mutex);
      cache->scratch_buffers = {};
    }
  }

  // Returns whether any executor had graphs. They are not captured again.
  bool ReleaseGraphs() {
    bool had_graphs = false;
    for (const std::shared_ptr<ExecutorCache>& cache : ListCaches()) {
      const absl::MutexLock cache_lock(cache->mutex);
      had_graphs |= std::exchange(cache->graphs, nullptr) != nullptr;
    }
    const absl::MutexLock lock(mutex_);
    are_graphs_released_ = true;
    return std::exchange(lazy_graphs_, nullptr) != nullptr || had_graphs;
  }

 private:
  std::vector<std::shared_ptr<ExecutorCache>> ListCaches() {
    const absl::MutexLock lock(mutex_);
    std::vector<std::shared_ptr<ExecutorCache>> caches;
    for (const std::weak_ptr<ExecutorCache>& weak_cache : caches_) {
      if (auto cache = weak_cache.lock()) caches.push_back(std::move(cache));
    }
    return caches;
  }

  absl::Mutex mutex_;
  std::vector<std::weak_ptr<ExecutorCache>> caches_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<LazyGraphCache> lazy_graphs_ ABSL_GUARDED_BY(mutex_);
  bool are_graphs_released_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace slideaug
