#include "core/engine/pipeline.h"

#include <random>
#include <semaphore>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "core/base/status.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

using absl::StatusCode;

thread_local bool is_device_thread = false;

// Records its stages in `result.parameters`: 1 for one on a device thread, 0 for one on another.
struct RecordingTask final : Task {
  void RecordStage() { result.parameters.push_back(is_device_thread ? 1 : 0); }

  absl::Status Preprocess() override {
    RecordStage();
    return on_preprocess();
  }

  absl::Status Postprocess() override {
    RecordStage();
    return absl::OkStatus();
  }

  std::function<absl::Status()> on_preprocess = absl::OkStatus;
};

// The pipeline passes it only to the runner, which does not call it.
struct UnusedModel final : Model {
  MOCK_METHOD(const ModelInfo&, GetInfo, (), (const, override));
  MOCK_METHOD(absl::Status, WarmUpExecutor, (DeviceExecutor&), (const, override));
  MOCK_METHOD(absl::StatusOr<std::unique_ptr<TaskFactory>>, CreateTaskFactory,
              (RequestOptions, const RequestContext&), (const, override));
  MOCK_METHOD(void, RunBatch, (std::span<Task* const>, DeviceExecutor&), (const, override));
};

class PipelineTest : public testing::Test {
 protected:
  absl::StatusOr<std::unique_ptr<TaskQueue>> OpenQueue(const std::string& caller_id = "") {
    return pipeline_.OpenQueue(&model_, caller_id, [this] {
      if (is_device_thread) ++device_callback_count_;
      result_signal_.release();
    });
  }

  static absl::Status PushTask(TaskQueue& queue, uint64_t index, int64_t byte_count = 0,
                               std::function<absl::Status()> on_preprocess = absl::OkStatus) {
    auto task = std::make_unique<RecordingTask>();
    task->result.first_index = index;
    task->byte_count = byte_count;
    task->batch_fraction = 0.3;
    task->on_preprocess = std::move(on_preprocess);
    return queue.Push(std::move(task));
  }

  // Polls only after a callback, so a missing callback fails the test.
  ChunkResult WaitForResult(TaskQueue& queue) {
    while (true) {
      if (std::optional<ChunkResult> result = queue.PopResult()) return *std::move(result);
      if (!result_signal_.try_acquire_for(std::chrono::seconds(30)))
        throw std::runtime_error("no result within 30 s");
    }
  }

  static Pipeline::BatchRunner CreateRunner() {
    is_device_thread = true;
    return [](const Model& /*model*/, std::span<Task* const> tasks) {
      for (RecordingTask* task : DowncastTasks<RecordingTask>(tasks)) task->RecordStage();
      return absl::OkStatus();
    };
  }

  UnusedModel model_;
  std::counting_semaphore<> result_signal_{0};
  std::atomic<int> device_callback_count_ = 0;
  absl::Notification unblock_;
  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(1000);
  Pipeline pipeline_{{.host_thread_count = 3,
                      .device_thread_count = 2,
                      .max_queue_count = 3,
                      .max_queue_bytes = 100,
                      .budget = budget_,
                      .create_runner = CreateRunner}};
};

TEST_F(PipelineTest, RunsOnlyBatchesOnDeviceThreads) {
  const auto queue = RequireOk(OpenQueue());
  RequireOk(PushTask(*queue, 0));
  ASSERT_TRUE(result_signal_.try_acquire_for(std::chrono::seconds(30)));
  EXPECT_THAT(WaitForResult(*queue).parameters, testing::ElementsAre(0, 1, 0));
  EXPECT_EQ(device_callback_count_, 0);
}

TEST_F(PipelineTest, WithholdsResultsBehindUnfinishedTask) {
  const auto queue = RequireOk(OpenQueue());
  RequireOk(PushTask(*queue, 0, 0, [this] {
    unblock_.WaitForNotification();
    return absl::OkStatus();
  }));
  RequireOk(PushTask(*queue, 1));
  absl::SleepFor(absl::Milliseconds(50));
  EXPECT_FALSE(queue->PopResult());
  unblock_.Notify();
  EXPECT_EQ(WaitForResult(*queue).first_index, 0);
  EXPECT_EQ(WaitForResult(*queue).first_index, 1);
  EXPECT_TRUE(queue->IsEmpty());
}

TEST_F(PipelineTest, ReturnsResultsInOrderForRandomDelaysAndFailures) {
  std::mt19937 generator(0);
  const auto queue = RequireOk(OpenQueue());
  std::vector<bool> should_throw;
  for (uint64_t index = 0; index < 200; ++index) {
    should_throw.push_back(generator() % 4 == 0);
    RequireOk(
        PushTask(*queue, index, 1, [delay = generator() % 300, throws = bool{should_throw.back()}] {
          absl::SleepFor(absl::Microseconds(delay));
          if (throws) throw std::bad_alloc();
          return absl::OkStatus();
        }));
  }
  for (uint64_t index = 0; index < 200; ++index) {
    const ChunkResult result = WaitForResult(*queue);
    EXPECT_EQ(result.first_index, index);
    EXPECT_EQ(result.parameters.size(), should_throw[index] ? 1 : 3);
    EXPECT_EQ(GetRetryDelay(result.status).has_value(), should_throw[index]);
  }
  EXPECT_EQ(budget_->reserved_bytes(), 0);
}

TEST_F(PipelineTest, ReservesBytesUntilResultOrQueueIsDestroyed) {
  auto destroyed_queue = RequireOk(OpenQueue());
  const auto live_queue = RequireOk(OpenQueue());
  RequireOk(PushTask(*destroyed_queue, 0, 50));
  RequireOk(PushTask(*live_queue, 0, 7));
  const ChunkResult result = WaitForResult(*live_queue);
  EXPECT_EQ(budget_->reserved_bytes(), 57);
  destroyed_queue.reset();
  for (int i = 0; i < 3000 && budget_->reserved_bytes() != 7; ++i)
    absl::SleepFor(absl::Milliseconds(10));
  EXPECT_EQ(budget_->reserved_bytes(), 7);
}

TEST_F(PipelineTest, LimitsReadAheadOfEachCaller) {
  auto large_queue = RequireOk(OpenQueue("first"));
  const auto same_caller_queue = RequireOk(OpenQueue("first"));
  const auto other_caller_queue = RequireOk(OpenQueue("second"));
  RequireOk(PushTask(*large_queue, 0, 400));
  RequireOk(PushTask(*same_caller_queue, 0, 10));
  RequireOk(PushTask(*other_caller_queue, 0, 10));
  EXPECT_FALSE(same_caller_queue->HasCapacity());
  EXPECT_TRUE(other_caller_queue->HasCapacity());
  large_queue.reset();
  EXPECT_TRUE(same_caller_queue->HasCapacity());
}

TEST_F(PipelineTest, LimitsQueueCountAndMemory) {
  const auto small_queue = RequireOk(OpenQueue());
  const auto large_queue = RequireOk(OpenQueue());
  const auto empty_queue = RequireOk(OpenQueue());
  EXPECT_THAT(OpenQueue().status(), HasError(StatusCode::kResourceExhausted, "3 streams"));
  RequireOk(PushTask(*small_queue, 0, 10));
  EXPECT_TRUE(small_queue->HasCapacity());
  RequireOk(PushTask(*large_queue, 0, 600));
  EXPECT_FALSE(small_queue->HasCapacity()) << "the budget is above its soft limit";
  EXPECT_TRUE(empty_queue->HasCapacity());
  EXPECT_THAT(PushTask(*empty_queue, 0, 600), HasError(StatusCode::kResourceExhausted, "full"));
  EXPECT_EQ(budget_->reserved_bytes(), 610);
}

}  // namespace
}  // namespace slideaug
