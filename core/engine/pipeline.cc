#include "core/engine/pipeline.h"

#include <deque>
#include <ranges>

#include "core/base/status.h"
#include "core/engine/prepared_request.h"

namespace slideaug {
namespace {

constexpr size_t kMaxTasksPerQueue = 256;
// A caller reads ahead as far as this many queues can, so that its many streams do not use up the
// memory budget and reduce other callers to one chunk at a time.
constexpr int64_t kMaxFullQueuesPerCaller = 4;

enum class Stage : uint8_t { kPreprocess, kDevice, kPostprocess };

struct PipelineTask final : BatchTask {
  double GetBatchFraction() const override { return task->batch_fraction; }

  bool CanBatchWith(const BatchTask& other_task) const override {
    const auto& other = static_cast<const PipelineTask&>(other_task);
    return stage == Stage::kDevice && model == other.model && task->CanBatchWith(*other.task);
  }

  const Model* model = nullptr;
  MemoryBudget::Reservation reservation;
  std::unique_ptr<Task> task;
  Stage stage = Stage::kPreprocess;  // The stage that it waits for or is in.
  bool finished = false;             // Guarded by the queue's mutex.
};

// Host tasks are not batched, so `batch` has one element.
void ProcessHostBatch(std::span<BatchTask* const> batch) {
  auto& entry = static_cast<PipelineTask&>(*batch.front());
  if (entry.stage == Stage::kPreprocess) {
    RunHostStage(*entry.task, &Task::Preprocess);
    if (entry.model != nullptr && entry.task->result.status.ok()) return;
    entry.stage = Stage::kPostprocess;
  }
  RunHostStage(*entry.task, &Task::Postprocess);
}

void ProcessDeviceBatch(Pipeline::BatchRunner& run_batch, bool postprocess_all,
                        std::span<BatchTask* const> batch) {
  const auto get_task = [](BatchTask* entry) {
    return static_cast<PipelineTask*>(entry)->task.get();
  };
  const auto tasks = batch | std::views::transform(get_task) | std::ranges::to<std::vector>();
  const absl::Status status = run_batch(*static_cast<PipelineTask*>(batch.front())->model, tasks);
  for (auto [entry, task] : std::views::zip(batch, tasks)) {
    task->result.status.Update(status);
    if (!postprocess_all && !task->result.rows.is_on_device()) continue;
    static_cast<PipelineTask*>(entry)->stage = Stage::kPostprocess;
    RunHostStage(*task, &Task::Postprocess);
  }
}

}  // namespace

struct TaskQueue::State {
  void EnqueueOnDevice(std::shared_ptr<PipelineTask> entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    entry->stage = Stage::kDevice;
    device_queue->Enqueue(std::move(entry));
  }

  void CloseDeviceQueueIfDrained() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (closed && preprocessing_count == 0) device_queue->Close();
  }

  // Moves a task that has left a scheduler to its next stage.
  void AdvanceTask(std::shared_ptr<PipelineTask> entry, Stage finished_stage) {
    {
      const absl::MutexLock lock(mutex);
      if (!device_queue) return;  // The TaskQueue was destroyed.
      if (finished_stage == Stage::kDevice && entry->stage == Stage::kDevice) {
        entry->stage = Stage::kPostprocess;
        postprocess_queue->Enqueue(std::move(entry));
        return;
      }
      const bool finished = entry->finished = entry->stage == Stage::kPostprocess;
      if (!finished) EnqueueOnDevice(entry);
      if (finished_stage == Stage::kPreprocess) {
        --preprocessing_count;
        CloseDeviceQueueIfDrained();
      }
      // A later task's result cannot be popped before the oldest one.
      if (!finished || entries.front() != entry) return;
    }
    entry.reset();
    on_result();
  }

  std::function<void()> on_result;

  absl::Mutex mutex;  // Guards the fields below. Acquired before a scheduler's mutex.
  std::unique_ptr<BatchScheduler::Queue> preprocess_queue, device_queue, postprocess_queue;
  std::deque<std::shared_ptr<PipelineTask>> entries;
  int64_t byte_count = 0;
  int preprocessing_count = 0;
  bool closed = false;
};

TaskQueue::TaskQueue(Pipeline& pipeline, const Model* model, std::string caller_id,
                     std::function<void()> on_result)
    : pipeline_(pipeline),
      model_(model),
      caller_id_(std::move(caller_id)),
      state_(std::make_shared<State>()) {
  const auto create_queue = [&](BatchScheduler& scheduler, Stage stage) {
    return scheduler.CreateQueue(
        caller_id_, [weak_state = std::weak_ptr(state_), stage](std::shared_ptr<BatchTask> entry) {
          if (const std::shared_ptr<State> state = weak_state.lock())
            state->AdvanceTask(std::static_pointer_cast<PipelineTask>(std::move(entry)), stage);
        });
  };
  state_->on_result = std::move(on_result);
  state_->preprocess_queue = create_queue(pipeline.host_scheduler_, Stage::kPreprocess);
  state_->device_queue = create_queue(pipeline.device_scheduler_, Stage::kDevice);
  state_->postprocess_queue = create_queue(pipeline.host_scheduler_, Stage::kPostprocess);
  const absl::MutexLock lock(pipeline.caller_mutex_);
  auto& byte_count = pipeline.caller_byte_counts_[caller_id_];
  if (!byte_count) byte_count = std::make_shared<std::atomic<int64_t>>(0);
  caller_byte_count_ = byte_count;
}

// The caller holds the state's mutex.
void TaskQueue::AddByteCount(int64_t byte_count) {
  state_->byte_count += byte_count;
  *caller_byte_count_ += byte_count;
}

TaskQueue::~TaskQueue() {
  const absl::MutexLock lock(state_->mutex);
  state_->preprocess_queue.reset();
  state_->device_queue.reset();
  state_->postprocess_queue.reset();
  state_->entries.clear();
  AddByteCount(-state_->byte_count);
  --pipeline_.open_queue_count_;
  const absl::MutexLock caller_lock(pipeline_.caller_mutex_);
  if (caller_byte_count_.use_count() == 2) pipeline_.caller_byte_counts_.erase(caller_id_);
  caller_byte_count_.reset();
}

bool TaskQueue::HasCapacity() const {
  const Pipeline::Options& options = pipeline_.options_;
  const absl::MutexLock lock(state_->mutex);
  return state_->entries.empty() ||
         (state_->byte_count < options.max_queue_bytes &&
          *caller_byte_count_ < kMaxFullQueuesPerCaller * options.max_queue_bytes &&
          state_->entries.size() < kMaxTasksPerQueue && !options.budget->IsAboveSoftLimit());
}

bool TaskQueue::IsEmpty() const {
  const absl::MutexLock lock(state_->mutex);
  return state_->entries.empty();
}

absl::Status TaskQueue::Push(std::unique_ptr<Task> task) {
  auto entry = std::make_shared<PipelineTask>();
  ABSL_ASSIGN_OR_RETURN(entry->reservation,
                        pipeline_.options_.budget->ReserveBytes(task->byte_count));
  const bool skip_preprocessing =
      model_ != nullptr && task->result.status.ok() && !task->NeedsPreprocessing();
  entry->model = model_;
  entry->task = std::move(task);

  const absl::MutexLock lock(state_->mutex);
  AddByteCount(entry->task->byte_count);
  state_->entries.push_back(entry);
  if (skip_preprocessing) {
    state_->EnqueueOnDevice(std::move(entry));
  } else {
    ++state_->preprocessing_count;
    state_->preprocess_queue->Enqueue(std::move(entry));
  }
  return absl::OkStatus();
}

void TaskQueue::Close() {
  const absl::MutexLock lock(state_->mutex);
  state_->closed = true;
  state_->CloseDeviceQueueIfDrained();
}

std::optional<ChunkResult> TaskQueue::PopResult() {
  std::shared_ptr<PipelineTask> entry;
  {
    const absl::MutexLock lock(state_->mutex);
    if (state_->entries.empty() || !state_->entries.front()->finished) return std::nullopt;
    entry = std::move(state_->entries.front());
    state_->entries.pop_front();
    AddByteCount(-entry->task->byte_count);
  }
  entry->task->result.reservation = std::move(entry->reservation);
  return std::move(entry->task->result);
}

Pipeline::Pipeline(Options options)
    : options_(std::move(options)),
      host_scheduler_({
          .thread_count = options_.host_thread_count,
          .create_processor = [this]() -> BatchScheduler::BatchProcessor {
            if (options_.on_host_thread_start) options_.on_host_thread_start();
            return ProcessHostBatch;
          },
          .on_batch = options_.device_thread_count == 0 ? options_.on_batch : nullptr,
      }),
      device_scheduler_({
          .thread_count = options_.device_thread_count,
          .batch_window = options_.batch_window,
          .create_processor = [this]() -> BatchScheduler::BatchProcessor {
            return std::bind_front(ProcessDeviceBatch, options_.create_runner(),
                                   options_.postprocess_on_device_thread);
          },
          .on_batch = options_.on_batch,
      }) {}

absl::StatusOr<std::unique_ptr<TaskQueue>> Pipeline::OpenQueue(const Model* model,
                                                               const std::string& caller_id,
                                                               std::function<void()> on_result) {
  ABSL_RETURN_IF_ERROR(options_.budget->AdmitSession());
  int queue_count = open_queue_count_;
  do {
    if (queue_count >= options_.max_queue_count) {
      return MakeOverloadError(
          absl::StrCat("the server is at its limit of ", options_.max_queue_count, " streams"));
    }
  } while (!open_queue_count_.compare_exchange_weak(queue_count, queue_count + 1));
  return std::unique_ptr<TaskQueue>(new TaskQueue(*this, model, caller_id, std::move(on_result)));
}

BatchScheduler::QueueStats Pipeline::GetQueueStats() const {
  BatchScheduler::QueueStats stats = host_scheduler_.GetQueueStats();
  stats.Merge(device_scheduler_.GetQueueStats());
  return stats;
}

}  // namespace slideaug
