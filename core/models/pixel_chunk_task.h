#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/models/model.h"
#include "core/models/views/device_pixels.h"
#include "core/models/views/view_renderer.h"

// The tasks for a validated PixelChunk that a style model or an encoder processes.

namespace slideaug {

// Runs a batch of tasks that have one tile each.
using TileBatchRunner = absl::FunctionRef<void(std::span<Task* const>)>;

// Runs the task of each tile, one batch at a time. The results therefore equal those of TileChunks,
// and the memory is that of one batch.
class HostChunkTask final : public Task {
 public:
  using TileTaskFactory = std::function<std::unique_ptr<Task>(TileChunk)>;

  struct TileCost {
    double batch_fraction;
    int64_t byte_count;
  };

  // `output` is the part of `chunk.output` that receives the feature rows of the tile tasks, or
  // their tiles if they return no rows.
  HostChunkTask(PixelChunk chunk, Buffer output, TileCost tile_cost,
                TileTaskFactory create_tile_task);

  // These process the first and the last batch.
  absl::Status Preprocess() override;
  absl::Status Postprocess() override;

  bool CanBatchWith(const Task& other) const override;

  // After Preprocess, the tasks of the first batch.
  std::vector<Task*> ListTileTasks() const;
  // Call it when the first batch has run.
  absl::Status RunRemainingBatches(TileBatchRunner run_batch);

 private:
  // Calls `body` in parallel with each index of `tile_tasks_`, and returns the first error.
  absl::Status ForEachTile(absl::FunctionRef<absl::Status(int64_t)> body) const;
  absl::Status AnnotateTileError(int64_t task_index, const absl::Status& status) const;

  const PixelChunk chunk_;
  const TileTaskFactory create_tile_task_;
  const int64_t batch_size_;
  int64_t finished_count_ = 0;  // The tiles before those of `tile_tasks_`.
  std::vector<std::unique_ptr<Task>> tile_tasks_;
};

// Processes a chunk in device memory, one range of tiles at a time, without waiting for the device.
class DeviceChunkTask : public Task {
 public:
  bool NeedsPreprocessing() const final { return false; }
  bool CanBatchWith(const Task& /*other*/) const final { return false; }
  absl::Status Postprocess() final { return readback_.RunCallbacks(); }

  absl::Status RunRanges(DeviceExecutor& executor);

 protected:
  struct Range {
    int64_t first_tile_index;  // Counts from the chunk's first tile.
    at::Tensor pixels;         // uint8 (N, H, W, 3)
    std::vector<uint64_t> tile_keys;
  };

  struct TileCost {
    const void* model_id;  // See DeviceExecutor::RunWithOomRetry.
    int64_t item_cost;
    int64_t pixel_count;  // Of the larger of the input and the output.
    int64_t parameter_count;
    double batch_fraction;
  };

  // `output` is the part of `chunk.output` that the task fills.
  DeviceChunkTask(PixelChunk chunk, Buffer output, std::shared_ptr<ViewRenderer> renderer,
                  TileCost tile_cost);

  // Runs again on smaller ranges if it runs out of memory.
  virtual absl::Status RunRange(const Range& range, DeviceExecutor& executor,
                                DeviceReadback& readback) = 0;

  const PixelChunk& chunk() const { return chunk_; }

  // Returns, for each tile of `range`, the part of `result.parameters` that starts `offset` values
  // into that tile's parameters.
  std::vector<std::span<float>> SliceParameters(const Range& range, int64_t offset,
                                                int64_t value_count);

 private:
  const PixelChunk chunk_;
  const std::shared_ptr<ViewRenderer> renderer_;
  const TileCost tile_cost_;
  DeviceReadback readback_;
};

// Implements Model::RunBatch for tasks of the classes above and tasks that have one tile.
void RunTileAndChunkTasks(std::span<Task* const> tasks, DeviceExecutor& executor,
                          TileBatchRunner run_batch);

}  // namespace slideaug
