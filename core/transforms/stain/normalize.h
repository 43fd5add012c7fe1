#pragma once

#include "core/transforms/stain/macenko.h"
#include "core/transforms/stain/reinhard.h"

// Stain normalisation. FromImage estimates the parameters of an image's tissue, and NormalizeImage
// maps the tissue to the stored parameters and leaves the glass unchanged. For a blank or uniform
// image, FromImage returns nullopt, and NormalizeImage returns false and leaves the image
// unchanged.

namespace slideaug {

// The target parameters of the stain normalisation views.
struct StainTarget {
  MacenkoStains macenko;
  ReinhardStatistics reinhard;
};

}  // namespace slideaug
