#include "core/models/pixel_chunk_task.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "core/base/status.h"
#include "core/models/views/device_views.h"
#include "core/models/views/pixel_chunks.h"

namespace slideaug {
namespace {

constexpr int64_t kMaxHostBatchBytes = 64 << 20;
constexpr int64_t kMaxRangePixelCount = 16 << 20;

}  // namespace

HostChunkTask::HostChunkTask(PixelChunk chunk, Buffer output, TileCost tile_cost,
                             TileTaskFactory create_tile_task)
    : chunk_(std::move(chunk)),
      create_tile_task_(std::move(create_tile_task)),
      batch_size_(std::clamp<int64_t>(std::min(static_cast<int64_t>(1 / tile_cost.batch_fraction),
                                               kMaxHostBatchBytes / tile_cost.byte_count),
                                      1, chunk_.tile_count)) {
  result.first_index = chunk_.first_index;
  result.item_count = chunk_.tile_count;
  result.rows = std::move(output);
  batch_fraction = tile_cost.batch_fraction * static_cast<double>(chunk_.tile_count);
  byte_count = batch_size_ * tile_cost.byte_count;
}

absl::Status HostChunkTask::Preprocess() {
  tile_tasks_.resize(std::min(batch_size_, chunk_.tile_count - finished_count_));
  return ForEachTile([&](int64_t task_index) -> absl::Status {
    const int64_t tile_index = finished_count_ + task_index;
    ABSL_ASSIGN_OR_RETURN(RgbImage image, ReadChunkTile(chunk_, tile_index));
    std::unique_ptr<Task>& task = tile_tasks_[task_index];
    task = create_tile_task_({chunk_.first_index + tile_index, Tile::Raw(std::move(image))});
    return AnnotateTileError(task_index,
                             task->result.status.ok() ? task->Preprocess() : task->result.status);
  });
}

absl::Status HostChunkTask::Postprocess() {
  ABSL_RETURN_IF_ERROR(ForEachTile([&](int64_t task_index) -> absl::Status {
    Task& task = *tile_tasks_[task_index];
    ABSL_RETURN_IF_ERROR(AnnotateTileError(
        task_index, task.result.status.ok() ? task.Postprocess() : task.result.status));
    const int64_t tile_index = finished_count_ + task_index;
    if (const std::span<std::byte> rows = task.result.rows.GetBytes(); !rows.empty()) {
      std::ranges::copy(rows, result.rows.GetBytes().subspan(tile_index * rows.size()).begin());
    } else {
      const RgbImage image{task.result.tile.size, std::move(task.result.tile.bytes)};
      WriteChunkTile(image, chunk_, tile_index);
    }
    return absl::OkStatus();
  }));
  for (const std::unique_ptr<Task>& task : tile_tasks_) {
    result.tile.size = task->result.tile.size;
    result.parameters.append_range(task->result.parameters);
    if (task->result.rows.byte_count() == 0)
      result.style_indices.push_back(task->result.style_index);
  }
  finished_count_ += std::ssize(tile_tasks_);
  tile_tasks_.clear();
  return absl::OkStatus();
}

// A task of one tile delegates to `other` if that is a chunk, so the recursion ends at two tiles.
bool HostChunkTask::CanBatchWith(const Task& other) const {
  return tile_tasks_[0]->CanBatchWith(other);
}

std::vector<Task*> HostChunkTask::ListTileTasks() const {
  return {std::from_range, tile_tasks_ | std::views::transform(&std::unique_ptr<Task>::get)};
}

absl::Status HostChunkTask::RunRemainingBatches(TileBatchRunner run_batch) {
  while (finished_count_ + std::ssize(tile_tasks_) < chunk_.tile_count) {
    ABSL_RETURN_IF_ERROR(Postprocess());
    ABSL_RETURN_IF_ERROR(Preprocess());
    run_batch(ListTileTasks());
  }
  return absl::OkStatus();
}

absl::Status HostChunkTask::ForEachTile(absl::FunctionRef<absl::Status(int64_t)> body) const {
  std::vector<absl::Status> statuses(tile_tasks_.size());
  at::parallel_for(0, std::ssize(statuses), 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) statuses[index] = body(index);
  });
  for (const absl::Status& status : statuses) ABSL_RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

absl::Status HostChunkTask::AnnotateTileError(int64_t task_index,
                                              const absl::Status& status) const {
  // The result of a chunk with one tile already has that tile's index.
  if (status.ok() || chunk_.tile_count == 1) return status;
  return AnnotateStatus(absl::StrCat("tile ", chunk_.first_index + finished_count_ + task_index),
                        status);
}

DeviceChunkTask::DeviceChunkTask(PixelChunk chunk, Buffer output,
                                 std::shared_ptr<ViewRenderer> renderer, TileCost tile_cost)
    : chunk_(std::move(chunk)), renderer_(std::move(renderer)), tile_cost_(tile_cost) {
  result.first_index = chunk_.first_index;
  result.item_count = chunk_.tile_count;
  result.rows = std::move(output);
  batch_fraction = std::max(1.0, tile_cost.batch_fraction * static_cast<double>(chunk_.tile_count));
  byte_count = chunk_.tile_count *
               (tile_cost.parameter_count * int64_t{sizeof(float)} + int64_t{sizeof(int64_t)});
}

absl::Status DeviceChunkTask::RunRanges(DeviceExecutor& executor) {
  result.parameters.resize(chunk_.tile_count * tile_cost_.parameter_count);
  const int64_t max_count = std::max<int64_t>(1, kMaxRangePixelCount / tile_cost_.pixel_count);
  absl::Status status;
  for (int64_t offset = 0; offset < chunk_.tile_count && status.ok(); offset += max_count) {
    const auto run_range = [&](int64_t first_index, int64_t count) {
      if (!status.ok()) return;
      Range range{.first_tile_index = offset + first_index};
      range.pixels = ReadChunkPixels(chunk_, range.first_tile_index, count, executor, readback_);
      range.tile_keys = DeriveTileKeys(*renderer_, range.pixels, executor);
      status = RunRange(range, executor, readback_);
    };
    executor.RunWithOomRetry(tile_cost_.model_id, std::min(max_count, chunk_.tile_count - offset),
                             tile_cost_.item_cost, run_range);
  }
  return status;
}

std::vector<std::span<float>> DeviceChunkTask::SliceParameters(const Range& range, int64_t offset,
                                                               int64_t value_count) {
  std::vector<std::span<float>> slices(range.tile_keys.size());
  for (auto&& [index, slice] : std::views::enumerate(slices)) {
    slice = std::span(result.parameters)
                .subspan((range.first_tile_index + index) * tile_cost_.parameter_count + offset,
                         value_count);
  }
  return slices;
}

void RunTileAndChunkTasks(std::span<Task* const> tasks, DeviceExecutor& executor,
                          TileBatchRunner run_batch) {
  std::vector<Task*> tile_tasks;
  std::vector<HostChunkTask*> host_chunk_tasks;
  for (Task* task : tasks) {
    if (auto* device_task = dynamic_cast<DeviceChunkTask*>(task)) {
      task->result.status = device_task->RunRanges(executor);
    } else if (auto* host_task = dynamic_cast<HostChunkTask*>(task)) {
      host_chunk_tasks.push_back(host_task);
      tile_tasks.append_range(host_task->ListTileTasks());
    } else {
      tile_tasks.push_back(task);
    }
  }
  if (!tile_tasks.empty()) run_batch(tile_tasks);
  for (HostChunkTask* task : host_chunk_tasks)
    task->result.status = task->RunRemainingBatches(run_batch);
}

}  // namespace slideaug
