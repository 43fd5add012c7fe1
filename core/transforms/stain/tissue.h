#pragma once

#include "core/transforms/pixels/pixel_math.h"

// What the stain normalisations share: the separation of tissue from glass, and its statistics.

namespace slideaug {

// Below this fraction of stained pixels, a tile is considered blank.
inline constexpr double kMinStainedFraction = 0.02;

// Returns 0 for glass, which is bright and nearly grey, rising to 1 for fully stained tissue.
SLIDEAUG_HOST_DEVICE float ComputeTissueWeight(Float3 levels) {
  // A pixel's distance from white is its darkest channel's distance from 255, plus the difference
  // between its brightest and darkest channels.
  constexpr float kMaxGlassDistance = 60;
  constexpr float kMinTissueDistance = 80;
  const float distance = 255 + levels.GetMax() - 2 * levels.GetMin();
  return ClampToRange(
      (distance - kMaxGlassDistance) * (1 / (kMinTissueDistance - kMaxGlassDistance)), 0.F, 1.F);
}

// Replaces tissue with `normalized` and keeps glass. Faint pixels are blended, so that no contour
// appears between the two. `normalized` is in [0, 255].
SLIDEAUG_HOST_DEVICE Float3 ReplaceTissue(Float3 levels, Float3 normalized) {
  return (levels + (normalized - levels) * ComputeTissueWeight(levels)).Map<RoundToLevel>();
}

// One pixel's contribution to TissueMoments. Each flag is 0 or 1.
struct TissueSample {
  float is_tissue, is_counted;
  Float3 value;
};

struct TissueMoments {
  static SLIDEAUG_HOST_DEVICE TissueMoments FromSample(TissueSample sample) {
    const Double3 value = (sample.value * sample.is_counted).Cast<double>();
    return {sample.is_tissue, sample.is_counted, value, value * value,
            value * Double3{value.y, value.z, value.x}};
  }

  SLIDEAUG_HOST_DEVICE TissueMoments operator+(const TissueMoments& other) const {
    return {tissue_count + other.tissue_count, count + other.count, sums + other.sums,
            squares + other.squares, products + other.products};
  }

  SLIDEAUG_HOST_DEVICE Double3 GetMean() const { return sums * (1 / count); }
  SLIDEAUG_HOST_DEVICE Matrix3<double> ComputeCovariance() const {
    const Double3 mean = GetMean();
    const Double3 diagonal = squares * (1 / count) - mean * mean;
    const Double3 off_diagonal = products * (1 / count) - mean * Double3{mean.y, mean.z, mean.x};
    return {{diagonal.x, off_diagonal.x, off_diagonal.z},
            {off_diagonal.x, diagonal.y, off_diagonal.y},
            {off_diagonal.z, off_diagonal.y, diagonal.z}};
  }

  double tissue_count;
  double count;  // Of the values in the sums.
  Double3 sums, squares;
  Double3 products;  // xy, yz and zx.
};

}  // namespace slideaug
