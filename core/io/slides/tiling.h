#pragma once

#include <stop_token>

#include "core/io/slides/slide.h"

namespace slideaug {

struct TilingContext {
  int thread_count = 1;
  std::stop_token stop_token;
  // If set, receives a thumbnail of the slide with the tissue and the tiles outlined. Not owned.
  RgbImage* thumbnail = nullptr;
};

// Selects the complete tiles with at least `tiling.min_tissue` tissue, in row-major order. The
// result may be empty. Errors include the slide's path.
absl::StatusOr<TileGrid> SelectTiles(const Slide& slide, const Tiling& tiling,
                                     const TilingContext& context = {});

// Validates that the tiles of a previously saved `grid` overlap `slide`, and sets `grid.mpp`.
absl::StatusOr<TileGrid> ResolveSavedGrid(const Slide& slide, TileGrid grid, const Tiling& tiling,
                                          const TilingContext& context = {});

}  // namespace slideaug
