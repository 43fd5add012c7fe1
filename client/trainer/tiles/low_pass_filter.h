#pragma once

#include <vector>

#include "core/runtime/tensors.h"

namespace slideaug::trainer {

// Returns the cutoff radii of STRAP's low-pass sweep, in cycles per tile, rescaled from tiles of
// 224 pixels to tiles of `tile_size` pixels.
std::vector<double> ComputeCutoffRadii(int tile_size);

// Removes the spatial frequencies above `cutoff_radius` cycles per image. `images` is float32
// (N, 3, H, W) with values in [0, 1].
at::Tensor ApplyLowPassFilter(const at::Tensor& images, double cutoff_radius);

}  // namespace slideaug::trainer
