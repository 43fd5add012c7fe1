#include "core/training/diffusion/gain_calibration.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

#include "core/models/diffusion/sampler.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

constexpr int64_t kSampleRowCount = 4096;
// A larger variance ratio occurs only on axes with negligible variance, where it is sampling noise.
constexpr double kMaxGain = 2;

// Equals at::cat({first, second}).index_select(0, row_indices), without copying both inputs.
at::Tensor GatherFromConcatenation(const at::Tensor& first, const at::Tensor& second,
                                   const at::Tensor& row_indices) {
  const int64_t first_row_count = first.size(0);
  return first.index_select(0, row_indices.clamp_max(first_row_count - 1))
      .where((row_indices < first_row_count).unsqueeze(1),
             second.index_select(0, (row_indices - first_row_count).clamp_min(0)));
}

}  // namespace

at::Tensor CalibrateGain(const Denoiser& uncalibrated_denoiser, const TrainingSet& dataset,
                         c10::Device device, uint64_t seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  const at::Tensor all_view_indices =
      at::cat({dataset.training.view_indices, dataset.validation.view_indices});
  const at::Tensor row_indices =
      at::randint(all_view_indices.numel(), {kSampleRowCount}, generator, at::kLong);
  const at::Tensor rows =
      GatherFromConcatenation(dataset.training.features, dataset.validation.features, row_indices);
  const at::Tensor coordinates = uncalibrated_denoiser.basis.ProjectRows(rows).to(device);
  const at::Tensor view_indices = all_view_indices.index_select(0, row_indices).to(device);
  const at::Tensor noise = at::randn(coordinates.sizes(), generator).to(device);
  const at::Tensor target_variance = coordinates.var(0, /*unbiased=*/true);
  const int64_t view_count = std::max<int64_t>(1, std::ssize(uncalibrated_denoiser.views));
  const Sampler sampler(uncalibrated_denoiser, {device, at::kFloat});

  std::vector<at::Tensor> gains;
  // The gain varies slowly with the step count, so most of the longer, more expensive schedules are
  // interpolated instead of measured.
  for (const int executed_step_count :
       {1, 2, 3, 4, 6, 8, 12, 16, Denoiser::kCalibrationStepCount}) {
    std::vector<at::Tensor> denoised_coordinates;
    for (int view_index = 0; view_index < view_count; ++view_index) {
      const Sampler::Plan plan =
          sampler.MakePlan({Denoiser::kCalibrationStepCount, executed_step_count}, view_index);
      const at::Tensor noisy_coordinates =
          coordinates.add(noise, plan.sigma).index({view_indices == view_index});
      if (noisy_coordinates.size(0) > 0)
        denoised_coordinates.push_back(sampler.DenoiseCoordinates(plan, noisy_coordinates));
    }
    const at::Tensor denoised_variance = at::cat(denoised_coordinates).var(0, /*unbiased=*/true);
    const at::Tensor gain =
        (target_variance / denoised_variance).sqrt().clamp(1 / kMaxGain, kMaxGain);
    for (int64_t remaining_count = executed_step_count - std::ssize(gains); remaining_count > 1;
         --remaining_count) {
      gains.push_back(gains.back().lerp(gain, 1.0 / static_cast<double>(remaining_count)));
    }
    gains.push_back(gain);
  }
  return at::stack(gains).cpu();
}

}  // namespace slideaug
