#include "core/engine/inline_call.h"

#include <algorithm>
#include <chrono>
#include <ranges>
#include <vector>

#include "core/base/status.h"
#include "core/runtime/device.h"

namespace slideaug {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kCancellationInterval = std::chrono::milliseconds(20);
// Chunks for each thread. A window grows while it takes less than kCancellationInterval, so that
// threads rarely wait for each other at its end.
constexpr int64_t kMinWindowSize = 2;
constexpr int64_t kMinEncoderWindowSize = 8;  // One full batch on a CPU.
constexpr int64_t kMinGpuWindowSize = 16;
constexpr int64_t kMaxWindowSize = 64;

// Splits `tasks` into consecutive batches that occupy at most `max_fraction`, or have one task.
std::vector<std::span<Task* const>> FormBatches(std::span<Task* const> tasks, double max_fraction) {
  constexpr double kRoundingTolerance = 1e-9;
  std::vector<std::span<Task* const>> batches;
  while (!tasks.empty()) {
    size_t count = 1;
    for (double fraction = tasks[0]->batch_fraction; count < tasks.size(); ++count) {
      fraction += tasks[count]->batch_fraction;
      if (fraction > max_fraction + kRoundingTolerance || !tasks[count]->CanBatchWith(*tasks[0]))
        break;
    }
    batches.push_back(tasks.first(count));
    tasks = tasks.subspan(count);
  }
  return batches;
}

class InlineCall {
 public:
  InlineCall(const PreparedRequest& request, BorrowedDevice& device,
             const InlineCallOptions& options)
      : request_(request), device_(device), options_(options) {}

  absl::Status Run(const ChunkSource& source, ResultConsumer consume_result) {
    int64_t window_size = GetMinWindowSize();
    for (int64_t first_index = 0; first_index < source.chunk_count;) {
      const Clock::time_point start_time = Clock::now();
      ABSL_RETURN_IF_ERROR(CheckCancellation(start_time));
      const int64_t count =
          std::min(window_size * options_.thread_count, source.chunk_count - first_index);
      ABSL_ASSIGN_OR_RETURN(const auto tasks, CreateTasks(source, first_index, count));
      ABSL_RETURN_IF_ERROR(RunTasks(tasks));
      for (const std::unique_ptr<Task>& task : tasks) {
        ABSL_RETURN_IF_ERROR(GetResultStatus(task->result));
        consume_result(task->result);
      }
      first_index += count;
      if (window_size < kMaxWindowSize && Clock::now() - start_time < kCancellationInterval)
        window_size *= 2;
    }
    return request_.task_factory->CheckInputComplete();
  }

 private:
  using Tasks = std::vector<std::unique_ptr<Task>>;

  ModelKind kind() const { return request_.info.model->kind; }

  int64_t GetMinWindowSize() const {
    if (request_.model != nullptr && device_.GetGpuIndex()) return kMinGpuWindowSize;
    return kind() == ModelKind::kEncoder ? kMinEncoderWindowSize : kMinWindowSize;
  }

  absl::Status CheckCancellation(Clock::time_point now) {
    if (now - last_check_time_ < kCancellationInterval) return absl::OkStatus();
    last_check_time_ = now;
    return options_.check_cancellation();
  }

  absl::Status GetResultStatus(const ChunkResult& result) const {
    // An error for several rows or tiles already has the index.
    if (result.status.ok() || kind() == ModelKind::kDenoiser || result.item_count > 1)
      return result.status;
    return AnnotateStatus(absl::StrCat("tile ", result.first_index), result.status);
  }

  absl::StatusOr<Tasks> CreateTasks(const ChunkSource& source, int64_t first_index,
                                    int64_t count) const {
    std::vector<absl::StatusOr<Chunk>> chunks(count);
    RunOnLibTorchThreads(count, source.is_expensive ? options_.thread_count : 1, [&](int64_t i) {
      chunks[i] = ConvertExceptionsToStatus(absl::StatusCode::kInternal,
                                            [&] { return source.get_chunk(first_index + i); });
    });
    Tasks tasks;
    for (absl::StatusOr<Chunk>& chunk : chunks) {
      ABSL_RETURN_IF_ERROR(chunk.status());
      ABSL_RETURN_IF_ERROR(ValidateChunkLocation(*chunk, std::nullopt));
      ABSL_ASSIGN_OR_RETURN(tasks.emplace_back(),
                            request_.task_factory->CreateTask(*std::move(chunk)));
    }
    return tasks;
  }

  absl::Status RunTasks(const Tasks& tasks) {
    const bool has_model = request_.model != nullptr;
    if (!has_model || std::ranges::any_of(tasks, &Task::NeedsPreprocessing)) {
      RunOnLibTorchThreads(std::ssize(tasks), options_.thread_count, [&](int64_t index) {
        Task& task = *tasks[index];
        if (!has_model || task.NeedsPreprocessing()) RunHostStage(task, &Task::Preprocess);
        if (!has_model) RunHostStage(task, &Task::Postprocess);
      });
    }
    if (!has_model) return absl::OkStatus();

    // Only the first error is reported, so the tasks after it need not run.
    std::vector<Task*> valid_tasks;
    double total_fraction = 0;
    for (const std::unique_ptr<Task>& task : tasks) {
      if (!task->result.status.ok()) break;
      valid_tasks.push_back(task.get());
      total_fraction += task->batch_fraction;
    }
    // As in DeviceContext: on a CPU each core runs its own batch, but all share a tile to stylise.
    if (device_.GetGpuIndex() || kind() == ModelKind::kStyle || valid_tasks.size() == 1)
      return RunBatchesInTurn(valid_tasks);
    const auto batches =
        FormBatches(valid_tasks, std::min(1.0, total_fraction / options_.thread_count));
    RunOnLibTorchThreads(std::ssize(batches), options_.thread_count, [&](int64_t index) {
      RunBatch(batches[index], batches.size() == 1 ? options_.thread_count : 1);
      for (Task* task : batches[index]) RunHostStage(*task, &Task::Postprocess);
    });
    return absl::OkStatus();
  }

  absl::Status RunBatchesInTurn(std::span<Task* const> tasks) {
    for (const std::span<Task* const> batch : FormBatches(tasks, 1)) {
      ABSL_RETURN_IF_ERROR(CheckCancellation(Clock::now()));
      RunBatch(batch, options_.thread_count);
    }
    RunOnLibTorchThreads(std::ssize(tasks), options_.thread_count,
                         [&](int64_t index) { RunHostStage(*tasks[index], &Task::Postprocess); });
    return absl::OkStatus();
  }

  void RunBatch(std::span<Task* const> batch, int thread_count) const {
    const absl::Status status = ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
      device_.RunWithExecutor(
          thread_count, BorrowedDevice::StreamChoice::kSeparate,
          [&](DeviceExecutor& executor) { request_.model->RunBatch(batch, executor); });
      return absl::OkStatus();
    });
    for (Task* task : batch) task->result.status.Update(status);
  }

  const PreparedRequest& request_;
  BorrowedDevice& device_;
  const InlineCallOptions& options_;
  Clock::time_point last_check_time_ = Clock::now();
};

}  // namespace

absl::Status RunInlineCall(const PreparedRequest& request, const ChunkSource& source,
                           ResultConsumer consume_result, BorrowedDevice& device,
                           const InlineCallOptions& options) {
  // Also the host stages of a model may use LibTorch's threads.
  std::optional<ScopedParallelism> parallelism;
  if (request.model != nullptr) parallelism.emplace(options.thread_count);
  return InlineCall(request, device, options).Run(source, consume_result);
}

}  // namespace slideaug
