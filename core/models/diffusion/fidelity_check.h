#pragma once

#include <vector>

#include "core/models/diffusion/sampling_function.h"

namespace slideaug {

// Compares a denoiser in a reduced precision with the same denoiser in float32.
class FidelityCheck {
 public:
  static constexpr int64_t kRowCount = 64;
  // As a fraction of the distance that augmentation moves the rows. It is half of the documented
  // 5%, because the check uses only the model's own samples.
  static constexpr double kMaxRelativeError = 0.025;

  // Computes the float32 results. `scale` holds each feature's deviation, on the model's device.
  // `condition_count` is the number of distinct row conditions. `view_codes` is undefined or has
  // kRowCount rows; see RowRandomInputs.
  FidelityCheck(const SamplingFunctionFactory& reference, const at::Tensor& scale,
                int condition_count, const at::Tensor& view_codes = {});

  // Whether the error is below kMaxRelativeError.
  bool MeetsTolerance(const SamplingFunctionFactory& candidate) const;

 private:
  struct TestCase {
    Schedule schedule;
    RowRandomInputs random_inputs;
    at::Tensor expected_displacement;
  };

  // The residual in feature units.
  at::Tensor ComputeDisplacement(const SamplingFunctionFactory& factory,
                                 const TestCase& test_case) const;

  at::Tensor scale_;
  at::Tensor standardized_rows_;
  std::vector<TestCase> test_cases_;
};

}  // namespace slideaug
