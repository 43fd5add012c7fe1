#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/api/tile_grid.h"
#include "core/base/rgb_image.h"
#include "core/io/images/resolution.h"

namespace slideaug {

// A slide as one library opened it.
struct SlideBackend {
  std::string vendor;
  Area bounds;
  std::optional<Resolution> resolution;
  std::vector<double> downsamples = {1};
  // Reads a square of `side` pixels of `level`, whose `corner` is in level-0 pixels. Thread-safe.
  // Errors do not include the path.
  std::function<absl::StatusOr<RgbImage>(Point corner, int level, int side)> read_square;
};

}  // namespace slideaug
