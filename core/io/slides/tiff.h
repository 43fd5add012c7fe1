#pragma once

#include "core/base/files.h"
#include "core/base/rgb_image.h"

namespace slideaug {

// Atomically writes `image` as a lossless single-level slide that OpenSlide can read.
absl::Status WriteTiledTiff(const RgbImage& image, double mpp, const Path& path);

}  // namespace slideaug
