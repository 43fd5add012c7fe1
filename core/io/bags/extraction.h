#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/io/bags/bag.h"
#include "core/io/bags/tile_coords.h"

// The bags that `slideaug extract` writes (see docs/formats.md). Errors include the path.

namespace slideaug {

inline constexpr int kBagFormatVersion = 1;
inline constexpr const char* kBagVersionAttribute = "slideaug_format";

struct ExtractedBag {
  std::string encoder;
  // Every input that determines the features, except the pixels. Stored as the attribute `recipe`.
  std::string manifest;
  std::vector<StoredView> views;  // views[0] is View::kOriginal.
  // Set for a slide, and for tile files whose names encode their coordinates.
  std::optional<TileGrid> grid;
  SlideLevel level;
  ExtractionFormat format = ExtractionFormat::kTrident;
  std::vector<std::string> tile_file_names;  // Set if the tiles were read from a directory.
};

// Writes atomically.
absl::Status WriteExtractedBag(const ExtractedBag& bag, const Path& path);

// Returns an empty string for a bag that `slideaug extract` did not write.
absl::StatusOr<std::string> ReadExtractionManifest(const Path& path);

}  // namespace slideaug
