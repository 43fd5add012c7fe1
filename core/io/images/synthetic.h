#pragma once

// Procedural images with the colours and level of detail of real inputs, for fidelity checks and
// benchmarks that must run without data.

#include <cstdint>

#include "core/base/rgb_image.h"

namespace slideaug {

// Draws nuclei on fibrous stroma in H&E colours. A `stain_intensity` of 0 gives blank background.
RgbImage GenerateSyntheticTissue(ImageSize size, uint64_t seed, double stain_intensity = 1);

// Draws coloured brush strokes.
RgbImage GenerateSyntheticPainting(ImageSize size, uint64_t seed);

}  // namespace slideaug
