#pragma once

#include <cstdint>

#include "core/base/array.h"
#include "core/base/buffer.h"
#include "core/base/rgb_image.h"

namespace slideaug {

// How dense RGB tiles are stored.
struct PixelFormat {
  DType dtype = DType::kUInt8;     // Floating-point values are in [0, 1].
  bool is_channels_first = false;  // (3, height, width) instead of (height, width, 3).

  bool operator==(const PixelFormat&) const = default;
};

// Consecutive tiles of one size that stay in the caller's host or device memory. The results equal
// those of one TileChunk for each tile. An invalid tile fails the whole chunk.
struct PixelChunk {
  uint64_t first_index = 0;
  int64_t tile_count = 0;
  ImageSize size;
  PixelFormat format;
  Buffer input;
  // Receives the tiles in `format`, or for EmbedOptions a float32 feature row for each view of each
  // tile. It is on the device of `input`, does not overlap it, and may be larger than the result.
  Buffer output;
};

}  // namespace slideaug
