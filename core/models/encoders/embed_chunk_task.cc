#include "core/models/encoders/embed_chunk_task.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/models/encoders/encoder.h"
#include "core/models/pixel_chunk_task.h"
#include "core/models/style/style_chunk_task.h"
#include "core/models/views/device_views.h"
#include "core/models/views/pixel_chunks.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

class DeviceEmbedTask final : public DeviceChunkTask {
 public:
  DeviceEmbedTask(std::shared_ptr<const EmbedSettings> settings, const PixelChunk& chunk,
                  Buffer output)
      : DeviceChunkTask(chunk, std::move(output), settings->renderer,
                        {.model_id = settings->encoder,
                         .item_cost = 1,
                         .pixel_count = chunk.size.pixels(),
                         .parameter_count = settings->CountParameters(),
                         .batch_fraction = settings->GetBatchFraction()}),
        settings_(std::move(settings)) {}

 private:
  absl::Status RunRange(const Range& range, DeviceExecutor& executor,
                        DeviceReadback& readback) override {
    std::vector<at::Tensor> view_features;
    int64_t parameter_offset = 0;
    for (const EmbedSettings::RepeatedView& view : settings_->views) {
      ABSL_ASSIGN_OR_RETURN(const at::Tensor pixels,
                            RenderView(view, range, parameter_offset, executor, readback));
      view_features.push_back(settings_->encoder->EncodePixels(pixels, executor));
      parameter_offset += view.view.CountParameters();
    }
    const at::Tensor features = at::cat(view_features, 1);
    const uint64_t first_index = chunk().first_index + range.first_tile_index;
    readback.AddTensor(features.isfinite().all(1), executor, [=](const at::Tensor& is_finite) {
      for (int64_t index = 0; index < is_finite.numel(); ++index) {
        if (!is_finite.const_data_ptr<bool>()[index])
          return AnnotateStatus(absl::StrCat("tile ", first_index + index),
                                MakeEncoderOverflowError());
      }
      return absl::OkStatus();
    });
    // As bytes, because the output need not be aligned for float32.
    const at::Tensor bytes = features.view(at::kByte);
    at::for_blob(result.rows.GetBytes().data() + range.first_tile_index * bytes.size(1),
                 bytes.sizes())
        .options(bytes.options())
        .target_device(bytes.device())
        .make_tensor()
        .copy_(bytes);
    return absl::OkStatus();
  }

  absl::StatusOr<at::Tensor> RenderView(const EmbedSettings::RepeatedView& repeated_view,
                                        const Range& range, int64_t parameter_offset,
                                        DeviceExecutor& executor, DeviceReadback& readback) {
    const View& view = repeated_view.view;
    const ImageSize size = chunk().size;
    const uint64_t first_index = chunk().first_index + range.first_tile_index;
    const std::vector<std::span<float>> parameters =
        SliceParameters(range, parameter_offset, view.CountParameters());
    std::vector<uint64_t> keys = range.tile_keys;
    for (uint64_t& key : keys) key = repeated_view.DeriveKey(key);
    if (view.HasStyle()) {
      const StyleSettings& style = *settings_->style;
      return ApplyStyleViewOnDevice(style, view,
                                    style.DrawSteps(view, keys, first_index, size, parameters),
                                    first_index, range.pixels, executor, readback);
    }
    std::vector<std::vector<SelectedStep>> tile_steps(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      std::ranges::copy(DrawViewParameters(view, keys[i], first_index + i,
                                           {.is_square = size.width == size.height}),
                        parameters[i].begin());
      tile_steps[i] = ListSelectedSteps(view, parameters[i]);
    }
    return ApplyStepsOnDevice(*settings_->renderer, view, tile_steps, range.pixels, executor,
                              readback);
  }

  const std::shared_ptr<const EmbedSettings> settings_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Task>> CreateEmbedChunkTask(
    std::shared_ptr<const EmbedSettings> settings, PixelChunk chunk) {
  ABSL_RETURN_IF_ERROR(ValidatePixelChunk(chunk));
  ABSL_ASSIGN_OR_RETURN(Buffer output, SliceChunkOutput(chunk, settings->GetFeatureByteCount()));
  if (chunk.input.is_on_device())
    return std::make_unique<DeviceEmbedTask>(std::move(settings), chunk, std::move(output));
  const HostChunkTask::TileCost tile_cost{
      settings->GetBatchFraction(),
      settings->ComputeTaskByteCount(chunk.size, /*encoded_byte_count=*/chunk.size.pixels() * 3)};
  return std::make_unique<HostChunkTask>(
      std::move(chunk), std::move(output), tile_cost, [settings](TileChunk tile) {
        return std::make_unique<EmbedTask>(settings, std::move(tile));
      });
}

}  // namespace slideaug
