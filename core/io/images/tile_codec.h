#pragma once

#include "absl/status/statusor.h"
#include "core/base/rgb_image.h"

namespace slideaug {

inline constexpr int64_t kMaxTilePixels = int64_t{20} * 1000 * 1000;

absl::Status ValidateTileSize(ImageSize size);

// Validates `tile` and returns its size without decoding it, so that the caller can reserve memory
// and reject an oversized image first. The EXIF orientation may swap width and height on decoding.
absl::StatusOr<ImageSize> ReadTileSize(const Tile& tile);

// ReadTileSize must have accepted `tile`.
absl::StatusOr<RgbImage> DecodeTile(Tile tile);

absl::StatusOr<Tile> EncodeTile(RgbImage image, ImageEncoding encoding);

}  // namespace slideaug
