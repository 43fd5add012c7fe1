#include "core/models/style/style_chunk_task.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/models/pixel_chunk_task.h"
#include "core/models/style/style_task.h"
#include "core/models/style/stylizer.h"
#include "core/models/views/device_views.h"
#include "core/models/views/pixel_chunks.h"
#include "core/ops/images.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

at::Tensor GatherTiles(const at::Tensor& pixels, std::span<const int64_t> indices,
                       const DeviceExecutor& executor) {
  const at::Tensor host_indices = executor.AllocateStagingTensor({std::ssize(indices)}, at::kLong);
  std::ranges::copy(indices, host_indices.data_ptr<int64_t>());
  return pixels.index_select(0, executor.CopyToDevice(host_indices));
}

// Stylises the tiles that selected the style step, and resizes the others.
absl::StatusOr<at::Tensor> ApplyStyleStep(const StyleSettings& settings,
                                          std::span<const StyleSteps> tile_steps,
                                          uint64_t first_index, const at::Tensor& pixels,
                                          DeviceExecutor& executor, DeviceReadback& readback) {
  ABSL_ASSIGN_OR_RETURN(const TileSizes sizes, settings.ComputeTileSizes(GetImageSize(pixels)));
  std::vector<Stylizer::Style> styles;
  std::vector<int64_t> stylized_indices;
  std::vector<int64_t> skipped_indices;
  for (const auto& [index, steps] : std::views::enumerate(tile_steps)) {
    (steps.style_index < 0 ? skipped_indices : stylized_indices).push_back(index);
    if (steps.style_index < 0) continue;
    ABSL_RETURN_IF_ERROR(settings.PreprocessStyle(steps.style_index));
    ABSL_ASSIGN_OR_RETURN(const std::span<const float> statistics,
                          settings.GetStatistics(steps.style_index, executor));
    styles.push_back({statistics, steps.alpha});
  }
  if (styles.empty()) return ResizeTiles(pixels, sizes.output_size);

  const StylizerOutput output = settings.stylizer->StylizePixels(
      skipped_indices.empty() ? pixels : GatherTiles(pixels, stylized_indices, executor), styles,
      sizes, executor);
  readback.AddTensor(output.overflow_mask, executor, [=](const at::Tensor& mask) {
    for (const auto& [position, index] : std::views::enumerate(stylized_indices)) {
      if (mask.const_data_ptr<bool>()[position])
        return AnnotateStatus(absl::StrCat("tile ", first_index + index), MakeStyleOverflowError());
    }
    return absl::OkStatus();
  });
  if (skipped_indices.empty()) return output.pixels;

  std::vector<int64_t> positions(tile_steps.size());
  int64_t next_position = 0;
  for (const int64_t index : stylized_indices) positions[index] = next_position++;
  for (const int64_t index : skipped_indices) positions[index] = next_position++;
  const at::Tensor skipped_pixels =
      ResizeTiles(GatherTiles(pixels, skipped_indices, executor), sizes.output_size);
  return GatherTiles(at::cat({output.pixels, skipped_pixels}), positions, executor);
}

class DeviceStyleTask final : public DeviceChunkTask {
 public:
  DeviceStyleTask(std::shared_ptr<const StyleSettings> settings, const View& view,
                  const PixelChunk& chunk, Buffer output, TileSizes sizes)
      : DeviceChunkTask(chunk, std::move(output), settings->renderer,
                        {.model_id = settings->stylizer,
                         .item_cost = sizes.GetMaxPixelCount(),
                         .pixel_count = std::max(chunk.size.pixels(), sizes.output_size.pixels()),
                         .parameter_count = view.CountParameters(),
                         .batch_fraction = settings->stylizer->GetBatchFraction(sizes)}),
        settings_(std::move(settings)),
        view_(view) {
    result.tile.size = sizes.output_size;
  }

 private:
  absl::Status RunRange(const Range& range, DeviceExecutor& executor,
                        DeviceReadback& readback) override {
    const uint64_t first_index = chunk().first_index + range.first_tile_index;
    const std::vector<StyleSteps> tile_steps =
        settings_->DrawSteps(view_, range.tile_keys, first_index, chunk().size,
                             SliceParameters(range, 0, view_.CountParameters()));
    ABSL_ASSIGN_OR_RETURN(const at::Tensor pixels,
                          ApplyStyleViewOnDevice(*settings_, view_, tile_steps, first_index,
                                                 range.pixels, executor, readback));
    WriteChunkPixels(pixels, chunk(), range.first_tile_index);
    for (const StyleSteps& steps : tile_steps) result.style_indices.push_back(steps.style_index);
    return absl::OkStatus();
  }

  const std::shared_ptr<const StyleSettings> settings_;
  const View view_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Task>> CreateStyleChunkTask(
    std::shared_ptr<const StyleSettings> settings, const View& view, PixelChunk chunk) {
  ABSL_RETURN_IF_ERROR(ValidatePixelChunk(chunk));
  if (settings->output_encoding != ImageEncoding::kRgb)
    return MakeInvalidArgumentError("output encoding must be raw RGB for a batch of raw tiles");
  ABSL_ASSIGN_OR_RETURN(const TileSizes sizes, settings->ComputeTileSizes(chunk.size));
  ABSL_ASSIGN_OR_RETURN(Buffer output,
                        SliceChunkOutput(chunk, GetTileByteCount(sizes.output_size, chunk.format)));
  if (chunk.input.is_on_device())
    return std::make_unique<DeviceStyleTask>(std::move(settings), view, chunk, std::move(output),
                                             sizes);
  const HostChunkTask::TileCost tile_cost{
      settings->stylizer->GetBatchFraction(sizes),
      settings->max_decoded_style_bytes + 3 * (chunk.size.pixels() + sizes.output_size.pixels())};
  return std::make_unique<HostChunkTask>(
      std::move(chunk), std::move(output), tile_cost, [settings, view](TileChunk tile) {
        return StyleTask::FromTileChunk(settings, view, std::move(tile));
      });
}

absl::StatusOr<at::Tensor> ApplyStyleViewOnDevice(const StyleSettings& settings, const View& view,
                                                  std::span<const StyleSteps> tile_steps,
                                                  uint64_t first_index, const at::Tensor& pixels,
                                                  DeviceExecutor& executor,
                                                  DeviceReadback& readback) {
  const auto apply_steps = [&](auto member, const at::Tensor& input) {
    const std::vector<std::vector<SelectedStep>> steps(std::from_range,
                                                       tile_steps | std::views::transform(member));
    return ApplyStepsOnDevice(*settings.renderer, view, steps, input, executor, readback);
  };
  ABSL_ASSIGN_OR_RETURN(at::Tensor output, apply_steps(&StyleSteps::leading_steps, pixels));
  ABSL_ASSIGN_OR_RETURN(
      output, ApplyStyleStep(settings, tile_steps, first_index, output, executor, readback));
  return apply_steps(&StyleSteps::trailing_steps, output);
}

}  // namespace slideaug
