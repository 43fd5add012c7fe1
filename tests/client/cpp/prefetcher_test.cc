#include "client/cpp/prefetcher.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <thread>

namespace slideaug {
namespace {

TEST(Prefetcher, RunsDepthItemsConcurrentlyAndPreservesOrder) {
  constexpr int kItemCount = 10;
  constexpr int kDepth = 3;
  std::latch first_items_started(kDepth);
  std::atomic<int64_t> started_count = 0;
  Prefetcher<int64_t> prefetcher(kItemCount, kDepth, [&](int64_t index) {
    ++started_count;
    if (index < kDepth) first_items_started.arrive_and_wait();
    return index * index;
  });
  for (int64_t index = 0; index < kItemCount; ++index) {
    EXPECT_LE(started_count, index + kDepth);
    EXPECT_EQ(prefetcher.Next(), index * index);
  }
  EXPECT_EQ(prefetcher.Next(), std::nullopt);
}

TEST(Prefetcher, DepthZeroProducesItemsOnCallingThread) {
  Prefetcher<std::thread::id> prefetcher(
      2, /*depth=*/0, [](int64_t /*index*/) { return std::this_thread::get_id(); });
  EXPECT_EQ(prefetcher.Next(), std::this_thread::get_id());
  EXPECT_EQ(prefetcher.Next(), std::this_thread::get_id());
  EXPECT_EQ(prefetcher.Next(), std::nullopt);
}

}  // namespace
}  // namespace slideaug
