#include "core/models/diffusion/schedule.h"

#include <array>
#include <cmath>

#include "core/base/status.h"

namespace slideaug {

double GetSigma(int timestep) {
  static const std::array<double, kTrainingTimestepCount> sigmas = [] {
    std::array<double, kTrainingTimestepCount> table{};
    double alpha_bar = 1;
    for (int i = 0; i < kTrainingTimestepCount; ++i) {
      const double sqrt_beta =
          std::lerp(std::sqrt(0.0015), std::sqrt(0.0195), i / (kTrainingTimestepCount - 1.0));
      alpha_bar *= 1 - sqrt_beta * sqrt_beta;
      table[i] = std::sqrt((1 - alpha_bar) / alpha_bar);
    }
    return table;
  }();
  return sigmas.at(timestep);
}

absl::StatusOr<Schedule> Schedule::Create(double strength, int total_step_count) {
  if (std::isnan(strength) || strength < 0 || strength > 1)
    return MakeInvalidArgumentError("strength must be in [0, 1]; got ", strength);
  if (total_step_count < 1 || total_step_count > kMaxSamplingStepCount) {
    return MakeInvalidArgumentError("steps must be in [1, ", kMaxSamplingStepCount, "]; got ",
                                    total_step_count);
  }
  const auto executed_step_count = static_cast<int>(std::lround(strength * total_step_count));
  if (executed_step_count == 0 && strength > 0) {
    return MakeInvalidArgumentError("strength must be 0 or at least ", 0.5 / total_step_count,
                                    " with ", total_step_count, " steps; got ", strength,
                                    ", which rounds to 0 steps; increase strength or steps");
  }
  return Schedule{total_step_count, executed_step_count};
}

std::vector<int> Schedule::GetTimesteps() const {
  std::vector<int> timesteps(executed_step_count);
  for (int i = 0; i < executed_step_count; ++i)
    timesteps[i] = 1 + (executed_step_count - 1 - i) * (kTrainingTimestepCount / total_step_count);
  return timesteps;
}

}  // namespace slideaug
