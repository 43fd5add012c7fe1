#pragma once

#include <array>
#include <string_view>

#include "core/base/files.h"
#include "core/base/status.h"

// Detection of slide files.

namespace slideaug {

// Extensions that only slide formats use.
inline constexpr std::array<std::string_view, 14> kSlideExtensions = {
    ".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".svslide", ".vms",
    ".vmu", ".czi",  ".dcm",  ".avs", ".btf", ".tf2",     ".tf8"};

// The default threshold above which a TIFF is treated as a slide rather than a tile.
inline constexpr int64_t kMaxTiffTilePixels = int64_t{2048} * 2048;

// Returns true for a file with an extension in kSlideExtensions, a directory of DICOM files, or a
// TIFF with more than `max_tile_pixels` pixels.
bool IsSlide(const Path& path, int64_t max_tile_pixels);

// Returns the file's stem, or the directory's name.
std::string GetSlideName(const Path& path);

// Returns the files to pass to OpenSlide: `path`, or the files of a DICOM directory, each of which
// opens the entire series. Errors include the path.
absl::StatusOr<std::vector<Path>> ListSlideFiles(const Path& path);

// Returns every file that holds data of the slide, in a fixed order: `path` and, for DICOM, MIRAX
// and Hamamatsu VMS or VMU, the files that belong to it. Errors include the path.
absl::StatusOr<std::vector<Path>> ListSlideDataFiles(const Path& path);

}  // namespace slideaug
