#include "core/runtime/device_executor.h"

#include <ATen/Parallel.h>

#include <thread>

#include "core/base/status.h"
#include "core/ops/noise.h"
#include "core/runtime/aten.h"
#include "core/runtime/device.h"
#include "core/runtime/executor_group.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

using testing::ElementsAre;

// Returns the size of each attempted batch. Batches above `max_count` run out of memory.
std::vector<int64_t> RecordAttempts(DeviceExecutor& executor, const void* model_id,
                                    int64_t item_count, int64_t max_count, int64_t item_cost = 1) {
  std::vector<int64_t> attempted_counts;
  int64_t next_index = 0;
  executor.RunWithOomRetry(model_id, item_count, item_cost,
                           [&](int64_t first_index, int64_t count) {
                             attempted_counts.push_back(count);
                             if (count > max_count) throw std::runtime_error("CUDA out of memory");
                             EXPECT_EQ(first_index, std::exchange(next_index, first_index + count));
                           });
  EXPECT_EQ(next_index, item_count);
  return attempted_counts;
}

TEST(DeviceExecutorTest, RemembersReducedBatchSizeForEachModel) {
  DeviceExecutor executor(c10::kCPU, 0);
  const int model = 0;
  const int other_model = 0;
  EXPECT_THAT(RecordAttempts(executor, &model, 10, 4), ElementsAre(10, 5, 2, 2, 2, 2, 2));
  EXPECT_THAT(RecordAttempts(executor, &model, 5, 4), ElementsAre(2, 2, 1));
  EXPECT_THAT(RecordAttempts(executor, &model, 2, 4, /*item_cost=*/2), ElementsAre(1, 1));
  EXPECT_THAT(RecordAttempts(executor, &other_model, 4, 4), ElementsAre(4));
}

TEST(DeviceExecutorTest, RestoresBatchSizeAfterSuccesses) {
  DeviceExecutor executor(c10::kCPU, 0);
  RecordAttempts(executor, nullptr, 16, 1);
  for (int i = 0; i < 100; ++i) RecordAttempts(executor, nullptr, 16, 16);
  EXPECT_THAT(RecordAttempts(executor, nullptr, 16, 16), ElementsAre(16));
}

TEST(DeviceExecutorTest, ReportsRetryDelayIfOneItemDoesNotFit) {
  DeviceExecutor executor(c10::kCPU, 0);
  const absl::Status status = ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
    RecordAttempts(executor, nullptr, 4, 0);
    return absl::OkStatus();
  });
  EXPECT_THAT(status, HasError(absl::StatusCode::kResourceExhausted, "out of memory"));
  EXPECT_TRUE(GetRetryDelay(AnnotateStatus("tile 3", status)));
  EXPECT_TRUE(executor.device_status().ok());
}

TEST(DeviceExecutorTest, OutOfMemoryReleasesScratchOfOtherExecutors) {
  const auto group = std::make_shared<ExecutorGroup>();
  DeviceExecutor idle_executor(c10::kCPU, 0, group);
  const auto scratch =
      idle_executor.AllocateScratchTensor({1000}, at::kFloat).storage().getWeakStorageImpl();
  EXPECT_FALSE(scratch.expired());
  std::jthread([&] {
    DeviceExecutor executor(c10::kCPU, 1, group);
    RecordAttempts(executor, nullptr, 2, 1);
  }).join();
  EXPECT_TRUE(scratch.expired());
}

TEST(DeviceExecutorTest, KeepsThreadCountWhenAnotherExecutorUsesFewer) {
  std::jthread([] {
    const DeviceExecutor wide_executor(c10::kCPU, 2);
    std::jthread([] { const DeviceExecutor narrow_executor(c10::kCPU, 1); }).join();
    GenerateRowNoise(at::zeros({1000, 2}, at::kLong), 100);
    EXPECT_EQ(at::get_num_threads(), 2);
  }).join();
}

TEST(CudaGraphTest, ReplaysCapturedKeysAndRunsOthersEagerly) {
  const absl::StatusOr<c10::Device> device = ResolveDevice("cuda");
  if (!device.ok()) GTEST_SKIP() << device.status().message();
  DeviceExecutor executor(*device, 0);
  int call_count = 0;
  const TensorFunction function = [&](std::span<const at::Tensor> inputs) {
    ++call_count;
    return std::vector{(inputs[0] + 1) * 2};
  };
  const auto create_inputs = [&](int64_t size, float value) {
    return std::array{at::full({size}, value, at::TensorOptions(*device))};
  };
  const auto run = [&](int64_t size, float value) {
    return executor.RunGraph({&function, size}, create_inputs(size, value), function)[0]
        .mean()
        .item<float>();
  };
  for (const int64_t size : {64, 32})
    executor.CaptureGraph({&function, size}, create_inputs(size, 0), function);

  call_count = 0;
  EXPECT_EQ(run(64, 1), 4);
  EXPECT_EQ(run(32, 2), 6);
  EXPECT_EQ(run(64, 3), 8);
  EXPECT_EQ(call_count, 0);
  EXPECT_EQ(run(16, 4), 10);
  EXPECT_EQ(call_count, 1);

  // An item that does not fit releases the graphs.
  EXPECT_THROW(RecordAttempts(executor, nullptr, 1, 0), std::bad_alloc);
  EXPECT_EQ(run(64, 5), 12);
  EXPECT_EQ(call_count, 2);
}

}  // namespace
}  // namespace slideaug
