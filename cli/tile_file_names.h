#pragma once

#include <optional>
#include <string>

#include "core/api/tile_grid.h"
#include "core/base/files.h"
#include "core/base/status.h"

// The name of a tile file encodes its slide and its corner, as in CMU-1_x256_y512.png.

namespace slideaug {

std::string FormatTileFileName(const std::string& slide_name, Point corner);

// Also accepts other prefixes, suffixes and extensions around "x<number>_y<number>".
std::optional<Point> ParseTileCorner(const Path& image_path);

// Fails if `directory` contains a tile of this slide that is not in `grid`, because readers would
// mistake that file for part of the new tiling.
absl::Status ValidateNoStaleTiles(const Path& directory, const std::string& slide_name,
                                  const TileGrid& grid);

}  // namespace slideaug
