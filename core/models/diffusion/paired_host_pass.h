#pragma once

#include <array>
#include <span>

#include "core/models/diffusion/fused_denoiser.h"
#include "core/models/diffusion/paired_conditioner.h"
#include "core/ops/placement.h"
#include "core/ops/rows.h"

namespace slideaug {

// The paired denoiser on one CPU core. Each block of rows stays in the cache from input to output.
class PairedHostPass {
 public:
  PairedHostPass(const TensorMap& weights, Standardization standardization, Placement placement);

  // See FusedDenoiser::AugmentHostRows.
  void AugmentRows(const PairedConditioner& conditioner, const FusedRequest& request,
                   const RowBlock& rows, std::span<const float> view_codes) const;

 private:
  struct Scratch;

  // `terms` has an element for each of the block's rows. `next_block` may have no rows.
  void AugmentBlock(const FusedRequest& request, const RowBlock& block, const RowBlock& next_block,
                    std::span<const PairedConditioner::Terms> terms, const Scratch& scratch) const;

  int64_t rank_;
  Standardization standardization_;
  std::array<float, 3> scalar_biases_;
  RowLayer input_layer_, expand_layer_, project_layer_, output_layer_;
};

}  // namespace slideaug
