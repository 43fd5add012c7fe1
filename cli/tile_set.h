#pragma once

#include <functional>
#include <optional>
#include <stop_token>
#include <vector>

#include "cli/common_args.h"
#include "cli/tile_input.h"
#include "core/io/bags/tile_coords.h"

namespace slideaug {

// Random access to the tiles of a slide or of a list of images.
struct TileSet {
  // If `thumbnail` is not null and `input` is a slide, it receives an overview of the tiling.
  static absl::StatusOr<TileSet> Open(const TileInput& input, const SlideArgs& args,
                                      RgbImage* thumbnail = nullptr,
                                      std::stop_token stop_token = {});
  static TileSet FromImages(std::vector<Path> image_paths);

  int64_t tile_count = 0;
  // Always set for a slide. Set for images only if every file name encodes a corner.
  std::optional<TileGrid> grid;
  SlideLevel level;  // The level of a slide from which other programs can read the tiles.
  std::function<absl::StatusOr<Tile>(int64_t tile_index)> read_tile;  // Thread-safe.
};

// Returns the grid of a slide that the server tiled.
TileGrid ToTileGrid(const v1::Contents& contents);

// Identifies the tiles of `grid` in the slide whose files have `slide_digest`.
std::string ComputeTilesDigest(std::string_view slide_digest, const TileGrid& grid);

// Prints a warning on standard error if `tile_count` is 0.
void WarnIfNoTiles(const Path& slide_path, int64_t tile_count);

}  // namespace slideaug
