#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <optional>
#include <utility>

namespace slideaug {

// Yields produce_item(0), ..., produce_item(item_count - 1) in order while the next `depth` items
// are produced on other threads, so reading and augmenting bags overlaps with training.
// `produce_item` must be thread-safe. The destructor waits for the items in progress and starts no
// others. With a `depth` of 0, Next() produces each item on the calling thread. Not thread-safe.
template <typename T>
class Prefetcher {
 public:
  Prefetcher(int64_t item_count, int depth, std::function<T(int64_t)> produce_item)
      : item_count_(item_count),
        launch_policy_(depth > 0 ? std::launch::async : std::launch::deferred),
        produce_item_(std::move(produce_item)) {
    for (int i = 0; i < std::max(depth, 1); ++i) ScheduleNextItem();
  }

  // Blocks until the next item is ready. Returns nullopt after the last item.
  std::optional<T> Next() {
    if (pending_items_.empty()) return std::nullopt;
    std::future<T> item = std::move(pending_items_.front());
    pending_items_.pop_front();
    item.wait();
    ScheduleNextItem();
    return item.get();
  }

 private:
  void ScheduleNextItem() {
    if (next_index_ < item_count_)
      pending_items_.push_back(std::async(launch_policy_, produce_item_, next_index_++));
  }

  int64_t item_count_;
  std::launch launch_policy_;
  int64_t next_index_ = 0;
  std::function<T(int64_t)> produce_item_;
  std::deque<std::future<T>> pending_items_;
};

}  // namespace slideaug
