#pragma once

#include <span>
#include <vector>

#include "core/api/tile_grid.h"

namespace slideaug {

// Guesses the tile size of coordinates that do not record it, as in CLAM's h5_files. Assumes that
// tiles do not overlap, so the caller must verify the result. `downsamples` are the slide's.
TileGrid InferTileGrid(std::vector<Point> corners, std::span<const double> downsamples);

}  // namespace slideaug
