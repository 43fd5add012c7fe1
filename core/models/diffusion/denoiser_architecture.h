#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "core/models/diffusion/sampling_function.h"
#include "core/models/diffusion/view_encoder.h"
#include "core/ops/placement.h"

namespace slideaug {

class FusedDenoiser;
struct Standardization;

// What a request needs to compute a model's RowRandomInputs::view_codes.
struct ViewInputs {
  ViewEncoder encoder;
  int64_t style_count = 1;  // A style step draws its index from [0, style_count).
};

// Draws RowRandomInputs::view_codes for a model whose transformations are not views.
struct CodeSampler {
  int64_t code_width = 0;
  // `row_index` is unset for the one draw of a bag.
  std::function<void(uint64_t draw_key, std::optional<int64_t> row_index, std::span<float> code)>
      draw_code;
};

// What the serving code needs to know about one denoiser architecture.
struct DenoiserArchitecture {
  // Validates the file, including its `mean` and `scale` tensors, and loads its weights.
  absl::StatusOr<SamplingFunctionFactory> (*load_sampler)(const ModelFile&, Placement);
  int int8_group_count = 0;
  // The parameter sets stored for each view. If there are several, the sampling function reads each
  // row's view from its condition, so rows of different views share one pass.
  int draws_per_view = 1;
  // Whether the sampling function reads RowRandomInputs::draw_counters or the codes of a
  // CodeSampler. A request may then set `view_per_row` although the model has no views.
  bool has_bag_draw = false;
  // Set if the sampling function reads RowRandomInputs::view_codes instead of `conditions`.
  absl::StatusOr<ViewInputs> (*load_view_inputs)(const ModelFile&) = nullptr;
  // Set if the architecture has a fused pass. `load_sampler` has accepted the file. Returns null if
  // the pass does not support the placement.
  std::unique_ptr<const FusedDenoiser> (*load_fused)(const ModelFile&, const Standardization&,
                                                     Placement) = nullptr;
  // An alternative to `load_view_inputs`, for a model without views.
  absl::StatusOr<CodeSampler> (*load_code_sampler)(const ModelFile&) = nullptr;
  // Whether `load_fused` accepts a CPU placement with the dtype int16. Precision "auto" then tries
  // it before float32.
  bool has_int16_pass = false;
  // If false, the file's `mean` and `scale` give only the features' order of magnitude.
  bool has_training_statistics = true;
};

}  // namespace slideaug
