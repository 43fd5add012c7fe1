#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "core/io/images/tiff/directory.h"
#include "core/io/images/tiff/ome_xml.h"

// Locates the directories that hold a TIFF's RGB image. `tiff` must be at the first directory.

namespace slideaug {

// Returns the images of an OME-TIFF, largest first. The result is empty for any other TIFF, and for
// one whose OME-XML was copied from an image of another size.
std::vector<OmeImage> ReadOmeImages(TIFF* tiff);

struct TiffPyramid {
  // Ordered by decreasing size. A level is one directory with colour samples, or three directories
  // with the red, green and blue planes.
  std::vector<std::vector<TiffDirectory>> levels;
  int significant_bits = 0;  // 0 if unspecified.
  // libvips stores YCbCr in JPEG 2000 tiles, with nothing to declare that.
  bool is_libvips_jpeg2000 = false;
};

// Fails if the image is not RGB, or if the file holds several scanned images.
absl::StatusOr<TiffPyramid> ReadTiffPyramid(TIFF* tiff);

}  // namespace slideaug
