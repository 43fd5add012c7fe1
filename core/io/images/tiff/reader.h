#pragma once

#include <memory>
#include <vector>

#include "core/api/tile_grid.h"
#include "core/base/files.h"
#include "core/base/rgb_image.h"

namespace slideaug {

class TiffChunkDecoder;
struct TiffPyramid;

// Reads regions of an RGB TIFF. Errors do not include the path. Copies share the open file.
// Thread-safe.
class TiffReader {
 public:
  static absl::StatusOr<TiffReader> Open(const Path& path);

  // Opens only the first directory, which must consist of 8-bit colour JPEG tiles. The reader fails
  // wherever OpenSlide could give another result: at an omitted tile, outside the image, and on any
  // warning of libjpeg.
  static absl::StatusOr<TiffReader> OpenStrictJpegLevel(const Path& path);

  // Largest first.
  std::vector<ImageSize> ListLevelSizes() const;

  // `region` is in pixels of `level`. Omitted tiles and pixels outside the image are white.
  absl::StatusOr<RgbImage> ReadRegion(int level, Area region) const;

 private:
  static absl::StatusOr<TiffReader> Create(const Path& path, const TiffPyramid& pyramid,
                                           bool is_strict);

  uint64_t cache_id_ = 0;
  bool is_strict_ = false;
  std::vector<std::shared_ptr<TiffChunkDecoder>> levels_;
};

}  // namespace slideaug
