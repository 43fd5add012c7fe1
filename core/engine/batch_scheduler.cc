#include "core/engine/batch_scheduler.h"

#include <algorithm>
#include <deque>
#include <tuple>
#include <utility>

#include "absl/time/clock.h"

namespace slideaug {

struct BatchScheduler::QueueEntry {
  std::shared_ptr<BatchTask> task;
  absl::Time enqueue_time;
};

struct BatchScheduler::QueueState {
  CallerState& GetCaller() const { return caller->second; }
  bool IsSmall() const { return submitted_batch_count <= 1; }

  const TaskCallback on_task_done;
  CallerMap::iterator caller;  // Valid until the Queue is destroyed.
  std::deque<QueueEntry> entries;
  double submitted_batch_count = 0;  // Since the queue was created, in full batches.
  bool closed = false;
};

struct BatchScheduler::ScheduledTask {
  std::shared_ptr<QueueState> queue;
  QueueEntry entry;
};

BatchScheduler::Queue::~Queue() {
  Close();
  std::deque<QueueEntry> dropped_entries;  // Destroyed after the lock is released.
  const absl::MutexLock lock(scheduler_.mutex_);
  scheduler_.ready_queues_.remove(state_);
  dropped_entries.swap(state_->entries);
  CallerState& caller = state_->GetCaller();
  caller.queued_task_count -= dropped_entries.size();
  if (--caller.queue_count == 0) scheduler_.callers_.erase(state_->caller);
}

void BatchScheduler::Queue::Enqueue(std::shared_ptr<BatchTask> task) {
  const absl::MutexLock lock(scheduler_.mutex_);
  if (state_->entries.empty()) scheduler_.ready_queues_.push_back(state_);
  CallerState& caller = state_->GetCaller();
  if (caller.queued_task_count++ == 0)
    caller.virtual_time = std::max(caller.virtual_time, scheduler_.virtual_time_);
  state_->submitted_batch_count += task->GetBatchFraction();
  state_->entries.push_back({std::move(task), absl::Now()});
}

void BatchScheduler::Queue::Close() {
  const absl::MutexLock lock(scheduler_.mutex_);
  if (!std::exchange(state_->closed, true)) --scheduler_.open_queue_count_;
}

BatchScheduler::BatchScheduler(Options options)
    : options_(std::move(options)), threads_started_(options_.thread_count) {
  for (int i = 0; i < options_.thread_count; ++i) threads_.emplace_back([this] { RunThread(); });
  // ThreadSanitizer sees the load in try_wait, but not the one that wait makes inside libstdc++.
  while (!threads_started_.try_wait()) threads_started_.wait();
}

BatchScheduler::~BatchScheduler() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

std::unique_ptr<BatchScheduler::Queue> BatchScheduler::CreateQueue(const std::string& caller_id,
                                                                   TaskCallback on_task_done) {
  auto state = std::make_shared<QueueState>(std::move(on_task_done));
  const absl::MutexLock lock(mutex_);
  state->caller = callers_.try_emplace(caller_id).first;
  auto queue = std::make_unique<Queue>(*this, state);
  ++state->GetCaller().queue_count;
  ++open_queue_count_;
  return queue;
}

BatchScheduler::QueueStats BatchScheduler::GetQueueStats() const {
  const absl::MutexLock lock(mutex_);
  QueueStats stats{.queued_batch_count = GetQueuedBatchCount()};
  if (!batch_start_times_.empty())
    stats.oldest_batch_duration = absl::Now() - *batch_start_times_.begin();
  return stats;
}

double BatchScheduler::GetQueuedBatchCount() const {
  double batch_count = 0;
  for (const std::shared_ptr<QueueState>& queue : ready_queues_) {
    for (const QueueEntry& entry : queue->entries) batch_count += entry.task->GetBatchFraction();
  }
  return batch_count;
}

bool BatchScheduler::ShouldWaitForTasks() const {
  return !stopping_ && !ready_queues_.empty() && open_queue_count_ > 0 && GetQueuedBatchCount() < 1;
}

bool BatchScheduler::WaitForBatch() {
  const auto has_tasks = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !ready_queues_.empty();
  };
  const auto is_window_closed = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !ShouldWaitForTasks();
  };
  while (true) {
    mutex_.Await(absl::Condition(&has_tasks));
    if (stopping_) return false;
    absl::Duration timeout = options_.batch_window;
    for (const std::shared_ptr<QueueState>& queue : ready_queues_) {
      timeout = std::min(timeout,
                         queue->entries.front().enqueue_time + options_.batch_window - absl::Now());
    }
    if (timeout <= absl::ZeroDuration()) return true;
    mutex_.AwaitWithTimeout(absl::Condition(&is_window_closed), timeout);
    // Another thread may have taken the tasks meanwhile.
    if (!stopping_ && !ready_queues_.empty()) return true;
  }
}

// Weighted fair queuing: each task is taken from the caller that has received the least work, and
// within that caller from its queues in round-robin order. The first task determines which others
// can join the batch.
//
// In every second batch, queues that have submitted at most one batch of work come first, unless
// their caller is ahead of its share. A small request therefore waits for at most two batches, and
// large requests keep at least half of the time.
std::vector<BatchScheduler::ScheduledTask> BatchScheduler::DequeueBatch() {
  const auto get_rank = [small_first = prioritize_small_requests_,
                         max_virtual_time = virtual_time_ + 1](const QueueState& queue) {
    const CallerState& caller = queue.GetCaller();
    const bool is_expedited =
        small_first && queue.IsSmall() && caller.virtual_time <= max_virtual_time;
    return std::tuple(!is_expedited, caller.virtual_time, caller.last_batch_index,
                      queue.IsSmall() != small_first);
  };
  std::vector<ScheduledTask> batch;
  double fill_fraction = 0;
  const auto can_join = [&](const QueueState& queue) {
    const BatchTask& task = *queue.entries.front().task;
    return batch.empty() || (fill_fraction + task.GetBatchFraction() <= 1 &&
                             task.CanBatchWith(*batch[0].entry.task));
  };
  while (true) {
    auto best = ready_queues_.end();
    for (auto position = ready_queues_.begin(); position != ready_queues_.end(); ++position) {
      if (can_join(**position) &&
          (best == ready_queues_.end() || get_rank(**position) < get_rank(**best)))
        best = position;
    }
    if (best == ready_queues_.end()) break;

    const std::shared_ptr<QueueState> queue = std::move(*best);
    ready_queues_.erase(best);
    const double task_fraction = queue->entries.front().task->GetBatchFraction();
    batch.push_back({queue, std::move(queue->entries.front())});
    queue->entries.pop_front();
    if (!queue->entries.empty()) ready_queues_.push_back(queue);
    fill_fraction += task_fraction;
    CallerState& caller = queue->GetCaller();
    caller.virtual_time += task_fraction;
    caller.last_batch_index = batch_index_;
    --caller.queued_task_count;
  }
  const QueueState& leading_queue = *batch[0].queue;
  prioritize_small_requests_ = !leading_queue.IsSmall();
  virtual_time_ = std::max(virtual_time_, leading_queue.GetCaller().virtual_time);
  ++batch_index_;
  return batch;
}

void BatchScheduler::RunThread() {
  BatchProcessor process_batch = options_.create_processor();
  threads_started_.count_down();
  while (true) {
    std::vector<ScheduledTask> batch;
    absl::Time start_time;
    {
      const absl::MutexLock lock(mutex_);
      if (!WaitForBatch()) return;
      batch = DequeueBatch();
      start_time = *batch_start_times_.insert(absl::Now());
    }
    BatchStats stats;
    std::vector<BatchTask*> tasks;
    for (const auto& [queue, entry] : batch) {
      tasks.push_back(entry.task.get());
      stats.fill_fraction += entry.task->GetBatchFraction();
      stats.queue_duration = std::max(stats.queue_duration, start_time - entry.enqueue_time);
    }
    process_batch(tasks);
    stats.compute_duration = absl::Now() - start_time;
    if (options_.on_batch) options_.on_batch(stats);
    {
      const absl::MutexLock lock(mutex_);
      batch_start_times_.erase(batch_start_times_.find(start_time));
    }
    for (auto& [queue, entry] : batch) queue->on_task_done(std::move(entry.task));
  }
}

}  // namespace slideaug
