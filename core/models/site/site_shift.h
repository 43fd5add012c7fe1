#pragma once

#include <string_view>

#include "core/models/diffusion/denoiser_architecture.h"

// The site model adds one Gaussian shift to all rows of a bag, as another hospital's staining and
// scanner would. The shift does not depend on the rows' values.

namespace slideaug {

inline constexpr std::string_view kSiteArchitecture = "site";

// The name of an (R, D) tensor. A shift is R standard normal values times this matrix.
inline constexpr const char* kShiftFactorName = "shift";

// The request's strength multiplies the shift. Always computes in float32.
DenoiserArchitecture GetSiteArchitecture();

}  // namespace slideaug
