#pragma once

#include "core/transforms/views/geometry.h"

// Bilinear warps with reflected borders. The spans have one size, whose sides are at most
// kMaxWarpedSide, and do not overlap.

namespace slideaug {

SLIDEAUG_HOST_DEVICE Int3 LoadPixel(const uint8_t* pixel) { return {pixel[0], pixel[1], pixel[2]}; }

// Interpolates `image`, after `orientation` has been applied to it, at a position in subpixels.
SLIDEAUG_HOST_DEVICE Int3 SampleBilinear(const uint8_t* image, ImageSize size,
                                         Orientation orientation, PixelPosition position) {
  // Reflecting the position is equivalent to reflecting each of its four neighbours.
  const PixelPosition last{(size.width - 1) * kSubpixelCount, (size.height - 1) * kSubpixelCount};
  position = orientation.GetSource(
      {ReflectCoordinate(position.x, last.x), ReflectCoordinate(position.y, last.y)}, last);
  const int right_weight = position.x & (kSubpixelCount - 1);
  const int bottom_weight = position.y & (kSubpixelCount - 1);
  const uint8_t* top = image + 3 * ((position.y >> kSubpixelBitCount) * size.width +
                                    (position.x >> kSubpixelBitCount));
  // A neighbour of weight 0 may be outside the image.
  const uint8_t* bottom = bottom_weight == 0 ? top : top + 3 * size.width;
  const int right = right_weight == 0 ? 0 : 3;
  const int left_weight = kSubpixelCount - right_weight;
  const Int3 sums =
      (LoadPixel(top) * left_weight + LoadPixel(top + right) * right_weight) *
          (kSubpixelCount - bottom_weight) +
      (LoadPixel(bottom) * left_weight + LoadPixel(bottom + right) * right_weight) * bottom_weight;
  constexpr int kShift = 2 * kSubpixelBitCount;
  constexpr int kHalf = 1 << (kShift - 1);
  return {(sums.x + kHalf) >> kShift, (sums.y + kHalf) >> kShift, (sums.z + kHalf) >> kShift};
}

void WarpAffine(ConstPixelSpan source, const AffineMap& map, PixelSpan destination);

void WarpElastic(ConstPixelSpan source, uint64_t seed, PixelSpan destination);

}  // namespace slideaug
