#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/models/model.h"
#include "core/models/style/bank.h"
#include "core/models/style/geometry.h"
#include "core/models/style/request_style.h"
#include "core/models/views/view_renderer.h"

namespace slideaug {

// The steps that one tile selected in a view that has a style step.
struct StyleSteps {
  // The steps refer to `parameters`, which has the layout of `view.parameters()`.
  static StyleSteps FromParameters(const View& view, std::span<float> parameters);

  std::vector<SelectedStep> leading_steps;
  int64_t style_index = -1;  // -1 if the tile skips the style step.
  float alpha = 1;
  std::vector<SelectedStep> trailing_steps;  // These run at the output size.
};

// The style options of one request, shared by its tasks. The methods are thread-safe.
struct StyleSettings {
  absl::StatusOr<TileSizes> ComputeTileSizes(ImageSize input_size) const;

  std::vector<float> DrawParameters(const View& view, uint64_t random_key, uint64_t tile_index,
                                    ImageSize input_size) const;

  // Draws the parameters of the tile with the index `first_index` + i from `random_keys[i]` into
  // `parameters[i]`, to which the result refers.
  std::vector<StyleSteps> DrawSteps(const View& view, std::span<const uint64_t> random_keys,
                                    uint64_t first_index, ImageSize input_size,
                                    std::span<const std::span<float>> parameters) const;

  // Decodes a style of the request, unless its statistics are known. Needs no device.
  absl::Status PreprocessStyle(int64_t style_index) const;

  // Call it after PreprocessStyle. It waits for the device only for a style image that the model
  // has not yet encoded. The result is valid while this object exists.
  absl::StatusOr<std::span<const float>> GetStatistics(int64_t style_index,
                                                       DeviceExecutor& executor) const;

  const Stylizer* stylizer = nullptr;
  const StyleBank* bank = nullptr;  // Used if `request_styles` is empty.
  std::vector<std::unique_ptr<RequestStyle>> request_styles;
  MemoryBudget::Reservation request_styles_reservation;
  int64_t max_decoded_style_bytes = 0;     // Of `request_styles`.
  std::shared_ptr<ViewRenderer> renderer;  // Applies the other steps of a view.
  float alpha = 1;
  int content_size = 0;
  int output_size = 0;
  ImageEncoding output_encoding = ImageEncoding::kRgb;
};

}  // namespace slideaug
