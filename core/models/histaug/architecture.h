#pragma once

#include "core/models/diffusion/denoiser_architecture.h"

namespace slideaug::histaug {

// Serves an imported HistAug network as a denoiser that runs one pass. The strength is the fraction
// of the way from a row to the network's output.
DenoiserArchitecture GetArchitecture();

}  // namespace slideaug::histaug
