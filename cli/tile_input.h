#pragma once

#include <span>
#include <vector>

#include "core/base/files.h"
#include "core/base/status.h"

namespace slideaug {

// The tiles of one bag: a slide, or the images of one directory.
struct TileInput {
  Path path;
  Path relative_name;             // Relative to the searched directory, without an extension.
  std::vector<Path> image_paths;  // Empty for a slide.
  // False if the user named this slide directly.
  bool is_from_directory_search = false;
  Path coords_path;  // If set, this file replaces --coords.
  // Whether to guess a tile size that the coordinates lack. The caller must verify the features.
  bool infers_tile_size = false;

  bool is_slide() const { return image_paths.empty(); }
};

// Returns the slides at or under `path`. If there are none, returns one input for each directory
// that contains images. A single image that `path` names directly is treated as a slide.
// Lists the skipped files on standard error.
absl::StatusOr<std::vector<TileInput>> FindTileInputs(const Path& path);

// Returns at most 64 evenly spaced images of `input`, whose contents identify it for --sample.
std::vector<Path> SelectKeyImages(const TileInput& input);

// Returns the coordinate file of `slide`, or an empty path if it has none. `coords_path` is that
// file, a directory of such files, with or without the slides' subdirectories, or the parent of
// such a directory that CLAM or Trident wrote.
Path ResolveCoordsFile(const TileInput& slide, const Path& coords_path);

// Fails if slides of the same name resolve to one coordinate file.
absl::Status ValidateDistinctCoordsFiles(std::span<const TileInput> slides,
                                         const Path& coords_path);

}  // namespace slideaug
