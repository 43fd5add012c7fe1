#pragma once

#include <array>
#include <cstddef>

#include "core/api/pixel_chunk.h"
#include "core/transforms/pixels/pixel_math.h"
#include "core/transforms/pixels/pixel_span.h"

// Converts 8-bit interleaved pixels to and from other layouts and element types.

namespace slideaug {

// `source` is a tile of the size of `destination`. Returns false if a floating-point value fails
// IsValidUnitValue.
bool ConvertFromFormat(const std::byte* source, PixelFormat format, PixelSpan destination);

// A floating-point value is the level divided by 255, correctly rounded.
void ConvertToFormat(ConstPixelSpan source, PixelFormat format, std::byte* destination);

// The levels of consecutive pixels as planes of floats, over which a scalar loop vectorises.
struct alignas(64) PixelBlock {
  static constexpr int kPixelCount = 256;

  // Loads from `first_pixel_index`. Past the end of `source`, the pixels are white.
  void Load(ConstPixelSpan source, int64_t first_pixel_index);
  // The levels must be integers in [0, 255]. Omits the pixels past the end of `destination`.
  void Store(PixelSpan destination, int64_t first_pixel_index) const;

  SLIDEAUG_HOST_DEVICE Float3 GetLevels(int index) const {
    return {planes[0][index], planes[1][index], planes[2][index]};
  }

  // Replaces each pixel with `map.MapLevels(pixel)`. `map` is a copy, so that it cannot alias.
  template <typename Map>
  SLIDEAUG_HOST_DEVICE void MapLevels(const Map map) {
    for (int index = 0; index < kPixelCount; ++index) {
      const Float3 levels = map.MapLevels(GetLevels(index));
      planes[0][index] = levels.x;
      planes[1][index] = levels.y;
      planes[2][index] = levels.z;
    }
  }

  std::array<std::array<float, kPixelCount>, 3> planes;
};

}  // namespace slideaug
