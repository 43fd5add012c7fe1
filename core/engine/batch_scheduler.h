#pragma once

#include <algorithm>
#include <functional>
#include <latch>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace slideaug {

// What a BatchScheduler needs to know about a unit of work.
class BatchTask {
 public:
  virtual ~BatchTask() = default;
  // The fraction of a full batch that the task occupies.
  virtual double GetBatchFraction() const = 0;
  virtual bool CanBatchWith(const BatchTask& other) const = 0;
};

struct BatchStats {
  double fill_fraction = 0;
  absl::Duration queue_duration;  // Of the task that waited longest.
  absl::Duration compute_duration;
};

// Forms batches from many queues, and processes them on a fixed set of threads. Callers share the
// threads equally, and a caller's queues share its part. Thread-safe.
// No thread waits for a consumer, and no method waits for a batch. Must outlive its queues.
class BatchScheduler {
  struct QueueState;

 public:
  // Must not throw.
  using BatchProcessor = absl::AnyInvocable<void(std::span<BatchTask* const>)>;
  using TaskCallback = std::function<void(std::shared_ptr<BatchTask>)>;

  struct Options {
    int thread_count = 1;
    // The longest that a partial batch waits for more tasks. It does not wait if every queue is
    // closed.
    absl::Duration batch_window;
    std::function<BatchProcessor()> create_processor;  // Called once on each thread.
    std::function<void(const BatchStats&)> on_batch;
  };

  // The tasks of one session. Thread-safe.
  class Queue {
   public:
    Queue(BatchScheduler& scheduler, std::shared_ptr<QueueState> state)
        : scheduler_(scheduler), state_(std::move(state)) {}
    // Drops the tasks that have not started.
    ~Queue();
    Queue(const Queue&) = delete;
    Queue& operator=(const Queue&) = delete;

    void Enqueue(std::shared_ptr<BatchTask> task);
    // Declares that no task will follow. Idempotent.
    void Close();

   private:
    BatchScheduler& scheduler_;
    const std::shared_ptr<QueueState> state_;
  };

  struct QueueStats {
    double queued_batch_count = 0;         // Work that has not started, in full batches.
    absl::Duration oldest_batch_duration;  // How long the oldest running batch has run.

    void Merge(const QueueStats& other) {
      queued_batch_count += other.queued_batch_count;
      oldest_batch_duration = std::max(oldest_batch_duration, other.oldest_batch_duration);
    }
  };

  // Returns once every thread has its processor.
  explicit BatchScheduler(Options options);
  // Waits for the running batches.
  ~BatchScheduler();

  // The thread that processed a task calls `on_task_done` with no lock held, possibly after the
  // queue has been destroyed.
  std::unique_ptr<Queue> CreateQueue(const std::string& caller_id, TaskCallback on_task_done);

  QueueStats GetQueueStats() const;

 private:
  struct QueueEntry;
  struct CallerState {
    double virtual_time = 0;  // The work that the caller has received, in full batches.
    int64_t last_batch_index = -1;
    size_t queued_task_count = 0;
    int queue_count = 0;
  };
  using CallerMap = std::map<std::string, CallerState>;
  struct ScheduledTask;

  void RunThread();
  // Returns false if the scheduler is stopping.
  bool WaitForBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool ShouldWaitForTasks() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  double GetQueuedBatchCount() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<ScheduledTask> DequeueBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  mutable absl::Mutex mutex_;  // Also guards every QueueState.
  // The queues that are not empty, in round-robin order.
  std::list<std::shared_ptr<QueueState>> ready_queues_ ABSL_GUARDED_BY(mutex_);
  int open_queue_count_ ABSL_GUARDED_BY(mutex_) = 0;
  CallerMap callers_ ABSL_GUARDED_BY(mutex_);  // Those that have a queue.
  // The virtual time of the caller that led the last batch. An idle caller earns no credit: its own
  // time is raised to this when it next has a task.
  double virtual_time_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t batch_index_ ABSL_GUARDED_BY(mutex_) = 0;
  std::multiset<absl::Time> batch_start_times_ ABSL_GUARDED_BY(mutex_);
  bool prioritize_small_requests_ ABSL_GUARDED_BY(mutex_) = true;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::latch threads_started_;
  std::vector<std::jthread> threads_;
};

}  // namespace slideaug
