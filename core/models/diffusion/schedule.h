#pragma once

#include <compare>
#include <vector>

#include "absl/status/statusor.h"

namespace slideaug {

inline constexpr int kTrainingTimestepCount = 1000;
inline constexpr int kMaxSamplingStepCount = 250;

// Returns the noise level at `timestep`, sigma = sqrt((1 - alpha_bar) / alpha_bar). A row x at that
// timestep is x + sigma * noise, up to a scale factor that sampling does not need.
double GetSigma(int timestep);

// The part of the reverse diffusion process that one augmentation executes.
struct Schedule {
  // T: the full process is sampled at timesteps 1 + i * floor(1000 / T).
  int total_step_count = 0;
  // K = round(strength * T): only the K least noisy steps are executed.
  int executed_step_count = 0;

  static absl::StatusOr<Schedule> Create(double strength, int total_step_count);

  // The strength after rounding to whole steps.
  float GetStrength() const {
    return static_cast<float>(executed_step_count) / static_cast<float>(total_step_count);
  }

  // Returns the executed timesteps in decreasing order. The last is 1.
  std::vector<int> GetTimesteps() const;

  auto operator<=>(const Schedule&) const = default;
};

}  // namespace slideaug
