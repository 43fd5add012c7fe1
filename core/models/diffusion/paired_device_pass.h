#pragma once

#include <array>

#include "core/models/diffusion/fused_denoiser.h"
#include "core/models/diffusion/paired_conditioner.h"
#include "core/ops/placement.h"
#include "core/ops/rows.h"

namespace slideaug {

// The paired denoiser for rows in device memory: four matrix products and two or three kernels.
class PairedDevicePass {
 public:
  PairedDevicePass(const TensorMap& weights, Standardization standardization, Placement placement);

  // See FusedDenoiser::AugmentDeviceRows.
  void AugmentRows(const PairedConditioner::Terms& terms, const FusedRequest& request,
                   const RowBlock& rows, DeviceExecutor& executor) const;

 private:
  // Sets the two folded members if the placement's dtype represents them precisely enough.
  void FoldStandardization(const at::Tensor& input_weight);

  // Returns the shift, the offset, the gain and the deviation as the rows of one matrix.
  at::Tensor UploadTerms(const PairedConditioner::Terms& terms, bool is_folded,
                         DeviceExecutor& executor) const;

  Placement placement_;
  Standardization standardization_;
  std::array<float, 3> scalar_biases_;
  // (input width, output width) views of the weights.
  at::Tensor input_weight_, expand_weight_, project_weight_, output_weight_;
  // The input layer for rows that are not standardised, or undefined. The bias is on the CPU.
  at::Tensor folded_weight_, folded_bias_;
};

}  // namespace slideaug
