#include "cli/tile_file_names.h"

#include <re2/re2.h>

#include <set>
#include <utility>

namespace slideaug {

std::string FormatTileFileName(const std::string& slide_name, Point corner) {
  return absl::StrCat(slide_name, "_x", corner.x, "_y", corner.y, ".png");
}

std::optional<Point> ParseTileCorner(const Path& image_path) {
  static const RE2 pattern(R"(.*(?:^|_)x(-?\d{1,9})_y(-?\d{1,9})(?:_.*)?)");
  Point corner;
  if (!RE2::FullMatch(image_path.stem().string(), pattern, &corner.x, &corner.y))
    return std::nullopt;
  return corner;
}

absl::Status ValidateNoStaleTiles(const Path& directory, const std::string& slide_name,
                                  const TileGrid& grid) {
  std::set<std::pair<int64_t, int64_t>> corners;
  for (const auto [x, y] : grid.corners) corners.emplace(x, y);
  std::error_code ignored_error;  // The directory may not exist yet.
  for (const Path& file : std::filesystem::directory_iterator(directory, ignored_error)) {
    const std::optional<Point> corner = ParseTileCorner(file);
    if (corner && file.filename() == FormatTileFileName(slide_name, *corner) &&
        !corners.contains({corner->x, corner->y})) {
      return absl::FailedPreconditionError(
          absl::StrCat(file.string(),
                       ": this tile is from a different tiling of the slide; empty the directory "
                       "or choose another --out"));
    }
  }
  return absl::OkStatus();
}

}  // namespace slideaug
