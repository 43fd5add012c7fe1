#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace slideaug {

// Slide coordinates and spans are in level-0 (full-resolution) pixels, as in OpenSlide, CLAM and
// Trident.

struct Point {
  int64_t x = 0;
  int64_t y = 0;

  bool operator==(const Point&) const = default;
};

struct Area {
  int64_t x = 0;
  int64_t y = 0;
  int64_t width = 0;
  int64_t height = 0;
};

inline constexpr int64_t kMaxTiles = 2'000'000;
inline constexpr int kMaxTileSide = 4096;

// Parameters for selecting the tiles of a slide.
struct Tiling {
  double mpp = 0.5;  // Micrometres per pixel.
  int size = 256;
  double min_tissue = 0.25;         // Minimum tissue fraction of a tile; 0 selects all tiles.
  std::optional<double> slide_mpp;  // Overrides the resolution in the slide's metadata.
  std::optional<Area> region;       // Defaults to the entire scanned area.
};

// The selected tiles of a slide.
struct TileGrid {
  int side = 0;                // Side length of a tile in output pixels.
  int64_t span = 0;            // Side length of a tile in level-0 pixels.
  double mpp = 0;              // Micrometres per output pixel; 0 if unknown.
  std::vector<Point> corners;  // Top-left corner of each tile.
};

}  // namespace slideaug
