#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/models/model.h"
#include "core/models/style/style_settings.h"

namespace slideaug {

// One tile in a view that has a style step. The steps before that one run in Preprocess, and those
// after it in Postprocess, at the output size.
class StyleTask final : public Task {
 public:
  StyleTask(std::shared_ptr<const StyleSettings> settings, View view, uint64_t tile_index);

  // Preprocess decodes the tile. An invalid tile sets `result.status`.
  static std::unique_ptr<StyleTask> FromTileChunk(std::shared_ptr<const StyleSettings> settings,
                                                  const View& view, TileChunk chunk);
  // Replaces Preprocess for a caller that has decoded the tile. Draws the view's
  // parameters from `random_key` and the tile's index.
  absl::Status SetDecodedTile(std::shared_ptr<const RgbImage> image, uint64_t random_key);

  // After preprocessing: false if the tile skips the style step, so that RunBatch ignores it.
  bool NeedsStylizing() const { return result.style_index >= 0; }

  absl::Status Preprocess() override;
  bool CanBatchWith(const Task& other) const override;
  absl::Status Postprocess() override;

  // Stylises preprocessed tasks that can be batched together. A tile that does not fit in memory
  // fails alone.
  static void RunBatch(std::span<StyleTask* const> tasks, DeviceExecutor& executor);

 private:
  absl::Status SetInputSize(ImageSize input_size);
  static void RunForwardPass(std::span<StyleTask* const> tasks, DeviceExecutor& executor);

  const std::shared_ptr<const StyleSettings> settings_;
  const View view_;
  StyleSteps steps_;  // Refers to `result.parameters`.
  TileSizes sizes_;
  Tile encoded_input_;
  std::shared_ptr<const RgbImage> input_;
  RgbImage output_;
};

}  // namespace slideaug
