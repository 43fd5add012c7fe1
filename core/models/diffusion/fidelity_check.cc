#include "core/models/diffusion/fidelity_check.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

namespace slideaug {
namespace {

constexpr int kStepCount = 20;

}  // namespace

FidelityCheck::FidelityCheck(const SamplingFunctionFactory& reference, const at::Tensor& scale,
                             int condition_count, const at::Tensor& view_codes)
    : scale_(scale) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const auto draw_random_inputs = [&] {
    const at::Tensor counters =
        at::randint(INT64_MAX, {kRowCount, 2}, generator).to(scale.device());
    return RowRandomInputs{
        .counters = counters,
        .conditions = at::randint(condition_count, {kRowCount}, generator).to(scale.device()),
        .draw_counters = counters.flip(1),
        .view_codes = view_codes.defined() ? view_codes.to(scale.device()) : view_codes};
  };
  // The full schedule maps noise to a sample of the model. Constant features standardise to zero.
  const at::Tensor feature_mask = scale != 0;
  const at::Tensor noise =
      at::randn({kRowCount, scale.numel()}, generator, at::kFloat).to(scale.device()) *
      feature_mask;
  const at::Tensor residual =
      reference({kStepCount, kStepCount}, 0)(noise.clone(), draw_random_inputs());
  standardized_rows_ = (noise + residual) * feature_mask;
  for (const int executed_step_count : {1, 8, kStepCount}) {
    TestCase& test_case =
        test_cases_.emplace_back(Schedule{kStepCount, executed_step_count}, draw_random_inputs());
    test_case.expected_displacement = ComputeDisplacement(reference, test_case);
  }
}

bool FidelityCheck::MeetsTolerance(const SamplingFunctionFactory& candidate) const {
  return std::ranges::all_of(test_cases_, [&](const TestCase& test_case) {
    const at::Tensor& expected = test_case.expected_displacement;
    const at::Tensor error = ComputeDisplacement(candidate, test_case) - expected;
    return (error.norm() / expected.norm()).item<double>() < kMaxRelativeError;
  });
}

at::Tensor FidelityCheck::ComputeDisplacement(const SamplingFunctionFactory& factory,
                                              const TestCase& test_case) const {
  const SamplingFunction sample = factory(test_case.schedule, 0);
  return sample(standardized_rows_.clone(), test_case.random_inputs).to(at::kDouble) * scale_;
}

}  // namespace slideaug
