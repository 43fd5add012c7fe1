#pragma once

#include "core/models/diffusion/fused_denoiser.h"
#include "core/models/diffusion/sampling_function.h"
#include "core/ops/rows.h"

namespace slideaug {

// Compares a fused pass with the plain operations in float32, on the model's device.
class FusedCheck {
 public:
  // `view_codes` is undefined, or a CPU tensor with at least kDrawCount codes.
  FusedCheck(const SamplingFunctionFactory& reference, Standardization standardization,
             const at::Tensor& view_codes);

  static constexpr int64_t kDrawCount = 12;

  // Replaces the test rows, which are white noise, with the model's outputs for them. A model can
  // move noise much further than features, which would understate its relative error.
  void ReplaceRowsWithOutputs();

  // Returns the error for rows of type `dtype`, beyond that of rounding to it, as a fraction of the
  // distance that augmentation moves them. It is infinite if the pass fails. On a CPU, every second
  // bag has a draw for each row.
  double MeasureError(const FusedDenoiser& denoiser, DType dtype, DeviceExecutor& executor) const;

 private:
  // Returns float64 rows.
  at::Tensor ComputeExpectedRows(const at::Tensor& rows) const;
  // Returns false if a row has a fault.
  bool AugmentRows(const FusedDenoiser& denoiser, DType dtype, const at::Tensor& rows,
                   DeviceExecutor& executor) const;
  bool HasDrawPerRow(int64_t bag_index) const { return rows_.is_cpu() && bag_index % 2 == 1; }

  SamplingFunction reference_;
  Standardization standardization_;
  at::Tensor rows_;        // Those of all bags, on the device.
  at::Tensor view_codes_;  // Undefined, or one for each row, on the CPU.
};

}  // namespace slideaug
