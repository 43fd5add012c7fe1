#include "core/engine/batch_scheduler.h"

#include <random>
#include <semaphore>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

using testing::ElementsAre;

struct NamedTask final : BatchTask {
  NamedTask(char name, double batch_fraction, int shape)
      : name(name), batch_fraction(batch_fraction), shape(shape) {}

  double GetBatchFraction() const override { return batch_fraction; }
  bool CanBatchWith(const BatchTask& other) const override {
    return shape == static_cast<const NamedTask&>(other).shape;
  }

  char name;
  double batch_fraction;
  int shape;
};

// A scheduler with one thread, which blocks in each batch until the test requests the next.
class SteppedScheduler {
 public:
  explicit SteppedScheduler(absl::Duration batch_window = absl::ZeroDuration())
      : scheduler_({.batch_window = batch_window, .create_processor = [this] {
                      return std::bind_front(&SteppedScheduler::ProcessBatch, this);
                    }}) {}
  ~SteppedScheduler() { batch_may_finish_.release(1000); }

  std::unique_ptr<BatchScheduler::Queue> CreateQueue(const std::string& caller_id = "") {
    return scheduler_.CreateQueue(caller_id, [](const std::shared_ptr<BatchTask>& /*task*/) {});
  }

  // Returns the names of the next batch's tasks, or nullopt if none starts within `timeout`.
  std::optional<std::string> StartNextBatch(absl::Duration timeout = absl::Seconds(30)) {
    if (std::exchange(batch_is_running_, false)) batch_may_finish_.release();
    batch_is_running_ = batch_started_.try_acquire_for(absl::ToChronoMilliseconds(timeout));
    return batch_is_running_ ? std::optional(task_names_) : std::nullopt;
  }

  std::vector<std::string> RunBatches(int count) {
    std::vector<std::string> batches(count);
    for (std::string& batch : batches) batch = StartNextBatch().value_or("(timeout)");
    return batches;
  }

 private:
  void ProcessBatch(std::span<BatchTask* const> tasks) {
    task_names_.clear();
    for (const BatchTask* task : tasks) task_names_ += static_cast<const NamedTask*>(task)->name;
    batch_started_.release();
    batch_may_finish_.acquire();
  }

  std::counting_semaphore<> batch_started_{0};
  std::counting_semaphore<> batch_may_finish_{0};
  bool batch_is_running_ = false;
  std::string task_names_;
  BatchScheduler scheduler_;
};

void EnqueueTasks(BatchScheduler::Queue& queue, std::string_view names, double batch_fraction = 1,
                  int shape = 0) {
  for (const char name : names)
    queue.Enqueue(std::make_shared<NamedTask>(name, batch_fraction, shape));
}

// The scheduler's thread starts blocked, so the test's tasks accumulate.
class BatchSchedulerTest : public testing::Test {
 protected:
  BatchSchedulerTest() {
    EnqueueTasks(*blocking_queue_, "-");
    scheduler_.StartNextBatch();
  }

  SteppedScheduler scheduler_;
  std::unique_ptr<BatchScheduler::Queue> blocking_queue_ = scheduler_.CreateQueue();
};

TEST_F(BatchSchedulerTest, SmallRequestDoesNotWaitForLargeRequest) {
  const auto large_queue = scheduler_.CreateQueue();
  const auto small_queue = scheduler_.CreateQueue();
  EnqueueTasks(*large_queue, "ABC");
  EnqueueTasks(*small_queue, "x");
  EXPECT_THAT(scheduler_.RunBatches(4), ElementsAre("A", "x", "B", "C"));
}

TEST_F(BatchSchedulerTest, AlternatesSmallAndLargeRequests) {
  const auto first_large_queue = scheduler_.CreateQueue();
  const auto second_large_queue = scheduler_.CreateQueue();
  EnqueueTasks(*first_large_queue, "ABC");
  EnqueueTasks(*second_large_queue, "abc");
  EXPECT_THAT(scheduler_.RunBatches(3), ElementsAre("A", "a", "B"));
  const auto small_queue = scheduler_.CreateQueue();
  for (const char name : {'1', '2', '3'}) EnqueueTasks(*small_queue, {&name, 1}, 0.3, name);
  EXPECT_THAT(scheduler_.RunBatches(6), ElementsAre("1", "b", "2", "C", "3", "c"));
}

TEST_F(BatchSchedulerTest, BatchesCompatibleTasksOfDifferentQueues) {
  const auto first_queue = scheduler_.CreateQueue();
  const auto incompatible_queue = scheduler_.CreateQueue();
  const auto second_queue = scheduler_.CreateQueue();
  EnqueueTasks(*first_queue, "ABC", 0.3);
  EnqueueTasks(*incompatible_queue, "1", 0.3, /*shape=*/1);
  EnqueueTasks(*second_queue, "x", 0.3);
  EXPECT_THAT(scheduler_.RunBatches(3), ElementsAre("AxB", "1", "C"));
}

TEST_F(BatchSchedulerTest, DestroyingQueueDropsItsTasks) {
  auto destroyed_queue = scheduler_.CreateQueue();
  const auto live_queue = scheduler_.CreateQueue();
  EnqueueTasks(*destroyed_queue, "A");
  EnqueueTasks(*live_queue, "x");
  destroyed_queue.reset();
  EXPECT_THAT(scheduler_.RunBatches(1), ElementsAre("x"));
}

// The stream counts and task sizes vary, and include small requests and several tasks per batch.
TEST(FairnessTest, CallerGetsHalfBesideCallerWithManyStreams) {
  std::mt19937 generator(0);
  const auto draw_fraction = [&] { return std::array{0.0625, 0.25, 1.0}.at(generator() % 3); };
  for (int trial = 0; trial < 12; ++trial) {
    SteppedScheduler scheduler;
    std::vector<std::unique_ptr<BatchScheduler::Queue>> queues;
    EnqueueTasks(*queues.emplace_back(scheduler.CreateQueue()), "-");
    scheduler.StartNextBatch();
    const double many_fraction = draw_fraction();
    const double single_fraction = draw_fraction();
    for (int stream = 0; stream < 64; ++stream) {
      const auto task_count = static_cast<size_t>((generator() % 2 == 0 ? 1 : 4) / many_fraction);
      EnqueueTasks(*queues.emplace_back(scheduler.CreateQueue("many")),
                   std::string(task_count, 'm'), many_fraction);
    }
    EnqueueTasks(*queues.emplace_back(scheduler.CreateQueue("single")), std::string(1000, 's'),
                 single_fraction);

    const std::string names = absl::StrJoin(scheduler.RunBatches(40), "");
    const double many_work = static_cast<double>(std::ranges::count(names, 'm')) * many_fraction;
    const double single_work =
        static_cast<double>(std::ranges::count(names, 's')) * single_fraction;
    EXPECT_NEAR(single_work / (single_work + many_work), 0.5, 0.06) << trial;
  }
}

TEST_F(BatchSchedulerTest, SmallRequestWaitsAtMostTwoBatchesAmongManyCallers) {
  std::vector<std::unique_ptr<BatchScheduler::Queue>> queues;
  for (int caller = 0; caller < 12; ++caller)
    EnqueueTasks(*queues.emplace_back(scheduler_.CreateQueue(std::to_string(caller))), "LLLL");
  scheduler_.RunBatches(15);
  EnqueueTasks(*queues.emplace_back(scheduler_.CreateQueue("small")), "ssss", 0.25);
  EXPECT_THAT(scheduler_.RunBatches(2), testing::Contains("ssss"));
}

TEST(BatchWindowTest, PartialBatchWaitsUntilFullOrClosed) {
  SteppedScheduler scheduler(absl::Hours(1));
  const auto queue = scheduler.CreateQueue();
  EnqueueTasks(*queue, "A", 0.5);
  EXPECT_EQ(scheduler.StartNextBatch(absl::Milliseconds(50)), std::nullopt);
  EnqueueTasks(*queue, "BC", 0.5);
  EXPECT_EQ(scheduler.StartNextBatch(), "AB");
  EXPECT_EQ(scheduler.StartNextBatch(absl::Milliseconds(50)), std::nullopt);
  queue->Close();
  EXPECT_EQ(scheduler.StartNextBatch(), "C");
}

TEST(BatchWindowTest, PartialBatchStartsWhenWindowExpires) {
  SteppedScheduler scheduler(absl::Milliseconds(30));
  const auto queue = scheduler.CreateQueue();
  const absl::Time start_time = absl::Now();
  EnqueueTasks(*queue, "A", 0.5);
  EXPECT_EQ(scheduler.StartNextBatch(), "A");
  EXPECT_GE(absl::Now() - start_time, absl::Milliseconds(29));
}

}  // namespace
}  // namespace slideaug
