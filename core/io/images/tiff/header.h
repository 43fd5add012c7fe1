#pragma once

#include <optional>

#include "core/base/files.h"
#include "core/base/rgb_image.h"
#include "core/io/images/resolution.h"

namespace slideaug {

// Describes the main image of a TIFF: the largest one of an OME-TIFF, and otherwise the first.
struct TiffHeader {
  ImageSize size;
  // From the OME-XML, or else from the resolution tags unless they hold a screen or print
  // resolution, such as 72 dpi.
  std::optional<Resolution> resolution;
  bool is_ome = false;
  bool is_tiled = false;
  bool is_greyscale = false;
  // True for the layouts that OpenCV and OpenSlide's generic TIFF driver reject or misread.
  bool requires_tiff_reader = false;
};

// Returns nullopt if `path` is not a readable TIFF.
std::optional<TiffHeader> ReadTiffHeader(const Path& path);

}  // namespace slideaug
