#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace slideaug {

// The device of a model and the dtype of its weights and activations. Accumulation is in float32.
struct Placement {
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = c10::kFloat;
  // Only with float32 on a CPU. Dense layers multiply in int8, except for those in the first
  // `float_group_count` layer groups. A model orders its groups by decreasing sensitivity to
  // quantisation.
  bool int8 = false;
  int float_group_count = 0;

  Placement GetGroupPlacement(int group_index) const {
    return {device, dtype, int8 && group_index >= float_group_count};
  }
  bool operator==(const Placement&) const = default;
};

// Returns "fp32", "bf16", "fp16", "int16", "int8", or "int8+fp32" if some groups run in float32.
std::string_view GetPrecisionName(Placement placement);

// Resolves a precision name. "auto" selects the fastest precision that `device` supports natively
// and that `meets_tolerance` accepts, or else fp32. For int8 it reverts up to half of the layer
// groups to float32, one at a time. If `int8_group_count` is 0, "int8" resolves to fp32.
absl::StatusOr<Placement> ChoosePlacement(c10::Device device, std::string_view precision,
                                          int int8_group_count,
                                          absl::FunctionRef<bool(Placement)> meets_tolerance);

}  // namespace slideaug
