#pragma once

#include <memory>
#include <vector>

#include "core/models/diffusion/correction.h"
#include "core/models/diffusion/denoiser.h"

namespace slideaug {

// AugDiff sampling for the whitened MLP: adds noise up to an intermediate level, then denoises
// deterministically. Thread-safe.
//
// This is DDIM with eta = 0 in the whitened variable u = y / sqrt(variance + sigma^2). In that
// variable the Gaussian part of the flow is the identity, so it is integrated exactly, and each
// step adds the network's output times the change in atan(sigma / sqrt(variance)).
class Sampler {
 public:
  // In order: the projection onto the axes, the inverse projection, the network's input and output
  // layers, and its blocks.
  static constexpr int kInt8GroupCount = 4;

  // The constants of one schedule, on the device.
  struct Plan {
    struct Step {
      at::Tensor input_gain;
      at::Tensor step_size;
      std::vector<at::Tensor> biases;
    };

    double sigma = 0;
    double tail_gain = 1;
    at::Tensor whitening_scale;
    at::Tensor unwhitening_scale;
    std::vector<Step> steps;
  };

  Sampler(Denoiser denoiser, Placement placement);

  int64_t width() const { return denoiser_.basis.mean.numel(); }

  // These two methods have the contracts of SamplingFunctionFactory and SamplingFunction.
  Plan MakePlan(Schedule schedule, int view_index = 0) const;
  at::Tensor ComputeResidual(const Plan& plan, const at::Tensor& standardized_rows,
                             const at::Tensor& noise) const;

  // The denoising stage of ComputeResidual. The input and the result are float32 (N, R) coordinates
  // along the axes.
  at::Tensor DenoiseCoordinates(const Plan& plan, const at::Tensor& noisy_coordinates) const;

 private:
  Denoiser denoiser_;
  Placement placement_;
  Correction correction_;
  std::unique_ptr<Dense> projection_;
  std::unique_ptr<Dense> inverse_projection_;
  at::Tensor zero_bias_;
};

absl::StatusOr<SamplingFunctionFactory> LoadWhitenedSampler(const ModelFile& file,
                                                            Placement placement);

}  // namespace slideaug
