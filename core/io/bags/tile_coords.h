#pragma once

#include <optional>
#include <span>

#include "core/api/extraction_format.h"
#include "core/api/tile_grid.h"
#include "core/base/files.h"

// The dataset `coords` and the attributes with which CLAM, Trident and STAMP record a tile's size.

namespace HighFive {  // NOLINT(readability-identifier-naming)
class Group;
}  // namespace HighFive

namespace slideaug {

// A level of a slide, as OpenSlide numbers it.
struct SlideLevel {
  int index = 0;
  double downsample = 1;
};

// Omits the attributes from which a program would derive other tiles than those of `grid`, so that
// the program rejects the file. For STAMP, `grid.mpp` must be positive. Propagates HighFive's
// exceptions.
absl::Status WriteCoords(const TileGrid& grid, SlideLevel level, ExtractionFormat format,
                         HighFive::Group& root);

// The properties of a slide that convert a file's units to level-0 pixels.
struct SlideScale {
  std::span<const double> downsamples;
  std::optional<double> mpp;
};

// Reads a bag or coordinate file of CLAM, Trident, STAMP or `slideaug extract`. The result has no
// `mpp`, and its `side` is 0 if the file records no tile size. Errors include the path.
absl::StatusOr<TileGrid> ReadSavedCoords(const Path& path, const SlideScale& scale);

}  // namespace slideaug
