#pragma once

#include <string_view>
#include <vector>

#include "core/io/weights/model_file.h"
#include "core/models/diffusion/basis.h"
#include "core/models/diffusion/sampling_function.h"
#include "core/models/diffusion/schedule.h"
#include "core/runtime/tensors.h"

namespace slideaug {

// The weights of a whitened MLP denoiser, as float32 on the CPU. See docs/methods.md.
struct Denoiser {
  static constexpr std::string_view kKind = "denoiser";
  static constexpr std::string_view kArchitecture = "whitened-mlp";
  static constexpr std::string_view kConditionalArchitecture = "conditional-mlp";
  static constexpr int kCalibrationStepCount = 20;

  Basis basis;
  TensorMap correction;
  // (kCalibrationStepCount, R). Row k restores the variance of each axis after a schedule that
  // executes k + 1 of kCalibrationStepCount steps.
  at::Tensor gain;
  std::vector<View> views;  // The views that the model is conditioned on.

  static absl::StatusOr<Denoiser> FromFile(const ModelFile& file);
  ModelFile ToFile() const;

  // Returns the (R) gain for a schedule whose first step is at `timestep`.
  at::Tensor InterpolateGain(int timestep) const;
};

}  // namespace slideaug
