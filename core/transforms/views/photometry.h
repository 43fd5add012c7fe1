#pragma once

#include "core/transforms/pixels/pixel_math.h"
#include "core/transforms/pixels/pixel_span.h"

namespace slideaug {

// Computes gain * level + offset in 16-bit fixed-point arithmetic, rounded and clamped to a level.
struct LevelMap {
  // `gain` is in [0, 3], and `pivot` is the level that stays unchanged.
  static SLIDEAUG_HOST_DEVICE LevelMap FromGain(float gain, float pivot) {
    // The most fractional bits with which the product and the offset fit.
    const int shift = gain < 0.99F ? 8 : (gain < 1.99F ? 7 : 6);
    const auto scale = static_cast<float>(1 << shift);
    return {static_cast<int>(rintf(gain * scale * 256)),
            static_cast<int>(rintf(pivot * (1 - gain) * scale)) + (1 << (shift - 1)), shift};
  }

  SLIDEAUG_HOST_DEVICE int MapLevel(int level) const {
    return ClampToRange(((level * multiplier >> 8) + offset) >> shift, 0, 255);
  }
  SLIDEAUG_HOST_DEVICE Int3 MapLevels(Int3 levels) const {
    return {MapLevel(levels.x), MapLevel(levels.y), MapLevel(levels.z)};
  }

  int multiplier, offset, shift;
};

// Matches torchvision's adjust_brightness followed by adjust_contrast.
struct ColourJitter {
  // In thousandths of a level.
  template <typename T>
  static SLIDEAUG_HOST_DEVICE T ComputeLuma(Vector3<T> levels) {
    return levels.Dot({299, 587, 114});
  }

  // `luma_sum` is of the image after `brightness_map`.
  SLIDEAUG_HOST_DEVICE LevelMap CreateContrastMap(int64_t luma_sum, int64_t pixel_count) const {
    const int64_t mean_luma = luma_sum / pixel_count;
    return LevelMap::FromGain(contrast, static_cast<float>(mean_luma) / 1000);
  }

  LevelMap brightness_map;
  float contrast;
};

// The spans have one size, and are equal or do not overlap.
void AdjustBrightnessAndContrast(ConstPixelSpan source, const ColourJitter& jitter,
                                 PixelSpan destination);

// In HSV, shifts the hue and scales the saturation, up to 1. The hue is not quantised.
struct HsvShift {
  SLIDEAUG_HOST_DEVICE Float3 MapLevels(Float3 levels) const {
    const float value = levels.GetMax();
    const float chroma = value - levels.GetMin();
    float scaled_hue = levels.x - levels.y + 4 * chroma;
    scaled_hue = value == levels.y ? levels.z - levels.x + 2 * chroma : scaled_hue;
    scaled_hue = value == levels.x ? levels.y - levels.z : scaled_hue;
    float hue = scaled_hue / SelectMax(chroma, 1.F) + hue_shift;
    hue -= 6 * rintf(hue * (1.F / 6));  // In [-3, 3].
    // The distances around the circle from the primary hues 0, 2 and -2.
    const Float3 distances{fabsf(hue), fabsf(fabsf(hue + 1) - 3), fabsf(fabsf(hue - 1) - 3)};
    const float new_chroma = SelectMin(chroma * saturation_scale, value);
    return {ComputeLevel(distances.x, value, new_chroma),
            ComputeLevel(distances.y, value, new_chroma),
            ComputeLevel(distances.z, value, new_chroma)};
  }

  // A channel equals `value` within 1 of its primary hue, and is smallest from a distance of 2.
  static SLIDEAUG_HOST_DEVICE float ComputeLevel(float distance, float value, float chroma) {
    return rintf(value - chroma * ClampToRange(distance - 1, 0.F, 1.F));
  }

  float hue_shift;  // In sixths of the circle.
  float saturation_scale;
};

}  // namespace slideaug
