#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/models/encoders/encoder_input.h"
#include "core/models/model.h"
#include "core/models/style/style_task.h"
#include "core/models/views/view_renderer.h"

namespace slideaug {

class Encoder;

// The options of one embedding request, shared by its tasks.
struct EmbedSettings {
  struct RepeatedView {
    // The first occurrence of a view draws what StylizeTile would; each repetition gets its own
    // key.
    uint64_t DeriveKey(uint64_t tile_key) const;

    View view;
    int repetition_index = 0;  // The number of equal views before this one.
  };

  // These describe one tile in all views.
  int64_t CountParameters() const;
  int64_t GetFeatureByteCount() const;
  double GetBatchFraction() const;
  int64_t ComputeTaskByteCount(ImageSize tile_size, int64_t encoded_byte_count) const;

  const Encoder* encoder = nullptr;
  std::vector<RepeatedView> views;
  std::shared_ptr<ViewRenderer> renderer;
  std::shared_ptr<const StyleSettings> style;  // Null unless a view has a style step.
};

// One tile in all the views of its request. The tile is decoded once.
class EmbedTask final : public Task {
 public:
  // An invalid tile sets `result.status`.
  EmbedTask(std::shared_ptr<const EmbedSettings> settings, TileChunk chunk);

  absl::Status Preprocess() override;
  bool CanBatchWith(const Task& other) const override;
  absl::Status Postprocess() override;

  // Stylises the views that need it, and encodes all views.
  static void RunBatch(std::span<EmbedTask* const> tasks, DeviceExecutor& executor);

 private:
  struct TileView {
    std::unique_ptr<StyleTask> style_task;  // Only for a view with a style step.
    EncoderInput input;
    std::span<std::byte> features;  // Part of `result.rows`.
    std::span<float> parameters;    // Part of `result.parameters`.
    EmbedTask* owner = nullptr;
  };

  // Moves the result of `view.style_task` to `view`, and destroys the task.
  static absl::Status FinishStyleTask(TileView& view);
  static void StylizeViews(std::span<TileView* const> views, DeviceExecutor& executor);
  static void EncodeViews(std::span<TileView* const> views, DeviceExecutor& executor);

  const std::shared_ptr<const EmbedSettings> settings_;
  Tile tile_;
  ImageSize tile_size_;
  std::vector<TileView> views_;
};

}  // namespace slideaug
