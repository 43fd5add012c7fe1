#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/base/memory_budget.h"
#include "core/engine/batch_scheduler.h"
#include "core/models/model.h"

namespace slideaug {

class TaskQueue;

// The threads that move tasks through the stages in core/models/model.h: host threads for
// preprocessing and postprocessing, and device threads for batches. Thread-safe. Must outlive its
// queues.
class Pipeline {
 public:
  // Runs the tasks of one model. An error applies to all of them. Must not throw.
  using BatchRunner = absl::AnyInvocable<absl::Status(const Model&, std::span<Task* const>)>;

  struct Options {
    int host_thread_count = 1;
    int device_thread_count = 0;  // With 0, tasks go from preprocessing to postprocessing.
    absl::Duration batch_window;
    // Saves a thread switch if Task::Postprocess is short. Results in device memory always do this.
    bool postprocess_on_device_thread = false;
    int max_queue_count = 256;
    int64_t max_queue_bytes = 8 << 20;  // How far one session may read ahead.
    std::shared_ptr<MemoryBudget> budget;
    std::function<void()> on_host_thread_start;
    std::function<BatchRunner()> create_runner;  // Called once on each device thread.
    // Reports device batches, or host tasks if there are no device threads.
    std::function<void(const BatchStats&)> on_batch;
  };

  // Returns once every thread is ready.
  explicit Pipeline(Options options);

  // `model` runs the queue's batches; it is null if the pipeline has no device threads. A pipeline
  // thread calls `on_result` after it finishes a task, with no lock held, possibly after the queue
  // has been destroyed. Fails with a retryable error at the limits on queues and memory.
  absl::StatusOr<std::unique_ptr<TaskQueue>> OpenQueue(const Model* model,
                                                       const std::string& caller_id,
                                                       std::function<void()> on_result);

  int open_queue_count() const { return open_queue_count_; }
  BatchScheduler::QueueStats GetQueueStats() const;

 private:
  friend class TaskQueue;

  const Options options_;
  std::atomic<int> open_queue_count_ = 0;
  absl::Mutex caller_mutex_;
  // The bytes in all queues of each caller. An entry is erased with the caller's last queue.
  std::map<std::string, std::shared_ptr<std::atomic<int64_t>>> caller_byte_counts_
      ABSL_GUARDED_BY(caller_mutex_);
  BatchScheduler host_scheduler_;
  BatchScheduler device_scheduler_;
};

// One session's tasks in a pipeline. Results come out in the order of Push. Thread-safe.
class TaskQueue {
 public:
  // Drops the tasks that are not running.
  ~TaskQueue();
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;

  // Always true for an empty queue, so that a session never waits for another session.
  bool HasCapacity() const;
  bool IsEmpty() const;

  // Reserves the task's `byte_count` until its result is destroyed.
  absl::Status Push(std::unique_ptr<Task> task);

  // Declares that no task will follow, so that the last batch does not wait for the window.
  void Close();

  // Returns the result of the oldest task, or nullopt if that task has not finished.
  std::optional<ChunkResult> PopResult();

 private:
  friend class Pipeline;
  struct State;

  TaskQueue(Pipeline& pipeline, const Model* model, std::string caller_id,
            std::function<void()> on_result);
  void AddByteCount(int64_t byte_count);

  Pipeline& pipeline_;
  const Model* const model_;
  const std::string caller_id_;
  std::shared_ptr<std::atomic<int64_t>> caller_byte_count_;
  const std::shared_ptr<State> state_;  // The schedulers' callbacks hold it weakly.
};

}  // namespace slideaug
