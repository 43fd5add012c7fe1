#include "core/models/diffusion/sampler.h"

#include <ATen/ops/sub.h>

#include <cmath>
#include <utility>

#include "core/base/status.h"
#include "core/ops/noise.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

// The int8 layer groups.
constexpr int kProjectionGroup = 0;
constexpr int kInverseProjectionGroup = 1;
constexpr int kInputOutputGroup = 2;
constexpr int kBlockGroup = 3;

}  // namespace

Sampler::Sampler(Denoiser denoiser, Placement placement)
    : denoiser_(std::move(denoiser)),
      placement_(placement),
      correction_(denoiser_.correction,
                  [&](const at::Tensor& weight, Epilogue epilogue) {
                    const int group_index =
                        epilogue == Epilogue::kBias ? kInputOutputGroup : kBlockGroup;
                    return MakeDense(weight, epilogue, placement.GetGroupPlacement(group_index));
                  }),
      projection_(MakeDense(denoiser_.basis.axes.t(), Epilogue::kBias,
                            placement.GetGroupPlacement(kProjectionGroup))),
      inverse_projection_(MakeDense(denoiser_.basis.axes, Epilogue::kBias,
                                    placement.GetGroupPlacement(kInverseProjectionGroup))),
      zero_bias_(at::zeros({width()}, placement.dtype).to(placement.device)) {}

Sampler::Plan Sampler::MakePlan(Schedule schedule, int view_index) const {
  const c10::Device device = placement_.device;
  const std::vector<int> timesteps = schedule.GetTimesteps();
  const at::Tensor& variance = denoiser_.basis.variance;
  const auto tail_variance = denoiser_.basis.tail_variance.item<double>();
  const double initial_sigma = GetSigma(timesteps.front());
  Plan plan{.sigma = initial_sigma,
            .tail_gain = std::sqrt(tail_variance / (tail_variance + initial_sigma * initial_sigma)),
            .whitening_scale = (variance + initial_sigma * initial_sigma).rsqrt().to(device),
            .unwhitening_scale =
                (variance.sqrt() * denoiser_.InterpolateGain(timesteps.front())).to(device)};

  const at::Tensor inverse_stddev =
      variance.narrow(0, 0, Correction::GetAxisCount(denoiser_.correction)).rsqrt();
  for (size_t i = 0; i < timesteps.size(); ++i) {
    const double sigma = GetSigma(timesteps[i]);
    const double next_sigma = i + 1 < timesteps.size() ? GetSigma(timesteps[i + 1]) : 0;
    Correction::Conditioning conditioning = correction_.ComputeConditioning(
        at::full({}, sigma, at::kFloat), at::full({}, view_index, at::kLong));
    for (at::Tensor& bias : conditioning.biases) bias = bias.to(placement_.dtype).to(device);
    const at::Tensor step_size =
        ((inverse_stddev * next_sigma).atan() - (inverse_stddev * sigma).atan()) *
        conditioning.output_gain;
    plan.steps.push_back(
        {conditioning.input_gain.to(device), step_size.to(device), std::move(conditioning.biases)});
  }
  return plan;
}

at::Tensor Sampler::DenoiseCoordinates(const Plan& plan,
                                       const at::Tensor& noisy_coordinates) const {
  const at::Tensor whitened = noisy_coordinates * plan.whitening_scale;
  // A view of the coordinates that the network corrects.
  const at::Tensor leading_coordinates =
      whitened.narrow(1, 0, plan.steps.front().step_size.numel());
  at::Tensor network_input =
      at::empty(leading_coordinates.sizes(), whitened.options().dtype(placement_.dtype));
  for (const Plan::Step& step : plan.steps) {
    at::mul_out(network_input, leading_coordinates, step.input_gain);
    leading_coordinates.addcmul_(correction_(network_input, step.biases), step.step_size);
  }
  return whitened.mul_(plan.unwhitening_scale);
}

// The denoised row is tail_gain * noisy_row plus a correction along the axes. Only that correction
// is computed in reduced precision; the row itself stays in float32.
at::Tensor Sampler::ComputeResidual(const Plan& plan, const at::Tensor& standardized_rows,
                                    const at::Tensor& noise) const {
  const at::Tensor noisy_rows = standardized_rows.add(noise, plan.sigma);
  const at::Tensor noisy_coordinates =
      (*projection_)(noisy_rows.to(placement_.dtype),
                     zero_bias_.narrow(0, 0, plan.whitening_scale.numel()))
          .to(at::kFloat);
  const at::Tensor coordinate_correction =
      DenoiseCoordinates(plan, noisy_coordinates).sub_(noisy_coordinates, plan.tail_gain);
  const at::Tensor row_correction =
      (*inverse_projection_)(coordinate_correction.to(placement_.dtype), zero_bias_);
  // Computes row_correction - (standardized_rows - tail_gain * noisy_rows) in the input's storage.
  at::Tensor residual = standardized_rows.sub_(noisy_rows, plan.tail_gain);
  at::sub_out(residual, row_correction, residual);
  return residual;
}

absl::StatusOr<SamplingFunctionFactory> LoadWhitenedSampler(const ModelFile& file,
                                                            Placement placement) {
  ABSL_ASSIGN_OR_RETURN(Denoiser denoiser, Denoiser::FromFile(file));
  return [sampler = std::make_shared<const Sampler>(std::move(denoiser), placement)](
             Schedule schedule, int view_index) -> SamplingFunction {
    return [sampler, plan = sampler->MakePlan(schedule, view_index)](
               const at::Tensor& standardized_rows, const RowRandomInputs& random_inputs) {
      return sampler->ComputeResidual(plan, standardized_rows,
                                      GenerateRowNoise(random_inputs.counters, sampler->width()));
    };
  };
}

}  // namespace slideaug
