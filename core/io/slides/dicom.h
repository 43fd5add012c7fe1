#pragma once

#include <optional>
#include <string>

#include "core/base/files.h"

// The DICOM metadata that OpenSlide does not expose, through libdicom.

namespace slideaug {

// Returns an empty string if `path` is not a readable DICOM file.
std::string ReadDicomSeriesUid(const Path& path);

// One resolution of a slide as it is stored: a DICOM instance or a TIFF directory.
struct StoredLevel {
  int64_t width = 0;
  // True if the container's tags make OpenSlide return Y, Cb and Cr as red, green and blue.
  bool has_undeclared_ycbcr = false;
};

// Returns nullopt if `path` is not a readable DICOM whole-slide image.
std::optional<StoredLevel> ReadDicomLevel(const Path& path);

}  // namespace slideaug
