#include "core/base/whitening_arrays.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/status.h"

namespace slideaug {

absl::Status ValidateWhitening(const Whitening& whitening) {
  const auto& [mean, scale, axes, gains] = whitening;
  if (axes.empty() || scale.size() != mean.size() || axes.size() != gains.size() * mean.size()) {
    return MakeInvalidArgumentError(
        "a whitening needs a mean and a scale for each feature, and an axis for each gain; got ",
        mean.size(), " means, ", scale.size(), " scales, ", gains.size(), " gains and ",
        axes.size(), " axis values");
  }
  const auto is_finite = [](float value) { return std::isfinite(value); };
  const auto is_positive = [](float value) { return std::isfinite(value) && value > 0; };
  if (!std::ranges::all_of(mean, is_finite) || !std::ranges::all_of(axes, is_finite) ||
      !std::ranges::all_of(scale, is_positive) || !std::ranges::all_of(gains, is_positive)) {
    return MakeInvalidArgumentError(
        "the values of a whitening must be finite, and its scales and gains must be positive");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Whitening>> ReadWhitening(const std::map<std::string, Array>& arrays) {
  Whitening whitening;
  bool has_whitening = false;
  for (const auto& [name, values] : {std::pair{kWhiteningMeanName, &whitening.mean},
                                     std::pair{kWhiteningScaleName, &whitening.scale},
                                     std::pair{kWhiteningAxesName, &whitening.axes},
                                     std::pair{kWhiteningGainsName, &whitening.gains}}) {
    const auto found = arrays.find(name);
    if (found == arrays.end()) continue;
    has_whitening = true;
    if (IsFloat(found->second.dtype)) *values = ToFloats(found->second.dtype, found->second.bytes);
  }
  if (!has_whitening) return std::nullopt;
  ABSL_RETURN_IF_ERROR(ValidateWhitening(whitening));
  return whitening;
}

}  // namespace slideaug
