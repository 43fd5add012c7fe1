#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "core/base/array.h"
#include "core/base/whitening.h"

// A Whitening in a model file.

namespace slideaug {

inline constexpr const char* kWhiteningMeanName = "whitening.mean";
inline constexpr const char* kWhiteningScaleName = "whitening.scale";
inline constexpr const char* kWhiteningAxesName = "whitening.axes";
inline constexpr const char* kWhiteningGainsName = "whitening.gains";

// Fails if the sizes of the fields are inconsistent, or if a scale or a gain is not positive.
absl::Status ValidateWhitening(const Whitening& whitening);

// Returns nullopt if `arrays`, the tensors of a model file, have no whitening.
absl::StatusOr<std::optional<Whitening>> ReadWhitening(const std::map<std::string, Array>& arrays);

}  // namespace slideaug
