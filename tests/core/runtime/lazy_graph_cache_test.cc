#include "core/runtime/lazy_graph_cache.h"

#include <thread>

#include "core/runtime/aten.h"
#include "core/runtime/device.h"
#include "core/runtime/executor_group.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

// Like a CUDA graph, it replays the work that was current at capture time into reused memory.
class FakeGraphCache final : public GraphCache {
 public:
  bool CanUseCurrentStream() const override { return is_stream_usable; }
  int64_t GetByteCount() const override { return byte_count; }

  void CaptureGraph(const GraphKey& key, std::span<const at::Tensor> /*inputs*/,
                    const TensorFunction& /*function*/) override {
    ++capture_count;
    if (fails_to_capture) throw std::runtime_error("operation not permitted during a capture");
    factors_[key] = captured_factor;
  }

  std::optional<std::vector<at::Tensor>> ReplayGraph(const GraphKey& key,
                                                     std::span<const at::Tensor> inputs) override {
    return std::vector{output_.resize_as_(inputs[0]).copy_(inputs[0] * factors_.at(key))};
  }

  bool is_stream_usable = true;
  bool fails_to_capture = false;
  int64_t byte_count = 0;
  float captured_factor = 2;
  int capture_count = 0;

 private:
  std::map<GraphKey, float> factors_;
  at::Tensor output_ = at::empty({0});
};

class LazyGraphCacheTest : public testing::Test {
 protected:
  at::Tensor RunDoubling(float value, int64_t size = 3, bool may_capture = true) {
    const TensorFunction double_input = [&](std::span<const at::Tensor> inputs) {
      ++eager_call_count_;
      return std::vector{inputs[0] * 2};
    };
    return cache_.RunFunction(key_, std::array{at::full({size}, value)}, double_input,
                              may_capture)[0];
  }

  // Returns the number of eager calls in five runs, whose results it checks.
  int CountEagerCalls(int64_t size = 3, bool may_capture = true) {
    eager_call_count_ = 0;
    for (const float value : {1.F, 2.F, 3.F, 4.F, 5.F})
      EXPECT_TRUE(RunDoubling(value, size, may_capture).equal(at::full({size}, 2 * value)));
    return eager_call_count_;
  }

  const std::shared_ptr<FakeGraphCache> graphs_ = std::make_shared<FakeGraphCache>();
  LazyGraphCache cache_{c10::kCPU, graphs_};
  FunctionKey key_ = FunctionKey::Create();
  int eager_call_count_ = 0;
};

TEST_F(LazyGraphCacheTest, ReplaysFromThirdCallOfEachKeyAndShape) {
  EXPECT_EQ(CountEagerCalls(), 2);
  EXPECT_EQ(CountEagerCalls(/*size=*/4), 2);
  EXPECT_EQ(CountEagerCalls(), 0);
  key_.variant = 2;
  EXPECT_EQ(CountEagerCalls(), 2);
  key_ = FunctionKey::Create();
  EXPECT_EQ(CountEagerCalls(), 2);
}

TEST_F(LazyGraphCacheTest, ResultSurvivesLaterReplay) {
  CountEagerCalls();
  const at::Tensor result = RunDoubling(1);
  RunDoubling(7);
  EXPECT_TRUE(result.equal(at::full({3}, 2.F)));
}

TEST_F(LazyGraphCacheTest, RunsEagerlyIfReplayDiffers) {
  graphs_->captured_factor = 2.001F;
  EXPECT_EQ(CountEagerCalls(), 5);
  EXPECT_EQ(graphs_->capture_count, 1);
}

TEST_F(LazyGraphCacheTest, RunsEagerlyIfCaptureFails) {
  graphs_->fails_to_capture = true;
  EXPECT_EQ(CountEagerCalls(), 5);
  EXPECT_EQ(graphs_->capture_count, 1);
}

TEST_F(LazyGraphCacheTest, NonFiniteResultDoesNotRejectGraph) {
  RunDoubling(NAN);
  RunDoubling(NAN);
  EXPECT_EQ(CountEagerCalls(), 0);
}

TEST_F(LazyGraphCacheTest, ThreadThatMayNotCaptureOnlyReplays) {
  EXPECT_EQ(CountEagerCalls(3, /*may_capture=*/false), 5);
  CountEagerCalls();
  EXPECT_EQ(CountEagerCalls(3, /*may_capture=*/false), 0);
  graphs_->is_stream_usable = false;
  EXPECT_EQ(CountEagerCalls(), 5);
}

TEST_F(LazyGraphCacheTest, LimitsGraphCountAndMemory) {
  CountEagerCalls(/*size=*/1);
  graphs_->byte_count = LazyGraphCache::kMaxByteCount;
  EXPECT_EQ(CountEagerCalls(/*size=*/2), 5);
  graphs_->byte_count = 0;
  for (int64_t size = 2; size < 50; ++size) CountEagerCalls(size);
  EXPECT_EQ(graphs_->capture_count, LazyGraphCache::kMaxGraphCount);
  for (int64_t size = 50; size < 1200; ++size) RunDoubling(0, size);
  EXPECT_EQ(CountEagerCalls(/*size=*/1), 0);
}

TEST(CudaLazyGraphTest, ExecutorsOnDifferentStreamsShareOneGraph) {
  const absl::StatusOr<c10::Device> device = ResolveDevice("cuda");
  if (!device.ok()) GTEST_SKIP() << device.status().message();
  const auto group = std::make_shared<ExecutorGroup>();
  const FunctionKey key = FunctionKey::Create();
  std::atomic<int> call_count = 0;
  const TensorFunction square = [&](std::span<const at::Tensor> inputs) {
    ++call_count;
    return std::vector{inputs[0].mm(inputs[0])};
  };
  const auto run_executor = [&](int first_value) {
    DeviceExecutor executor(*device, 1, group);
    for (int value = first_value; value < first_value + 50; ++value) {
      const std::array inputs = {
          at::full({256, 256}, value, at::device(*device).dtype(at::kFloat))};
      const at::Tensor output = RunWithLazyGraph(executor, key, inputs, square)[0];
      EXPECT_TRUE(output.eq(256 * value * value).all().item<bool>()) << value;
    }
  };
  std::jthread(run_executor, 0).join();
  EXPECT_LT(call_count.exchange(0), 10);
  {
    const std::jthread first_thread(run_executor, 50);
    const std::jthread second_thread(run_executor, 100);
  }
  EXPECT_EQ(call_count, 0);
}

}  // namespace
}  // namespace slideaug
