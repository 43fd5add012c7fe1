#pragma once

#include "core/base/host_device.h"
#include "core/transforms/pixels/pixel_span.h"

namespace slideaug {

struct PixelPosition {
  int x, y;
};

// One of the eight symmetries of a square. All zeros is the identity.
struct Orientation {
  // Rotates anticlockwise, then flips horizontally if `is_mirrored` is set.
  static Orientation FromTurns(int quarter_turn_count, bool is_mirrored) {
    return {.swaps_axes = quarter_turn_count % 2 == 1,
            .reverses_rows = quarter_turn_count == 1 || quarter_turn_count == 2,
            .reverses_columns = (quarter_turn_count >= 2) != is_mirrored};
  }

  // Maps a position in the output to the source. `last` is the bottom right position.
  SLIDEAUG_HOST_DEVICE PixelPosition GetSource(PixelPosition position, PixelPosition last) const {
    const int x = reverses_columns ? last.x - position.x : position.x;
    const int y = reverses_rows ? last.y - position.y : position.y;
    return swaps_axes ? PixelPosition{y, x} : PixelPosition{x, y};
  }

  bool swaps_axes;  // Requires a square image.
  bool reverses_rows;
  bool reverses_columns;
};

// The spans have one size and do not overlap.
void RotateAndFlip(ConstPixelSpan source, Orientation orientation, PixelSpan destination);

}  // namespace slideaug
