#include "core/io/images/tile_codec.h"

#include <utility>

#include "core/base/status.h"
#include "core/io/images/codec.h"
#include "core/io/images/image_header.h"

namespace slideaug {

absl::Status ValidateTileSize(ImageSize size) {
  if (size.width <= 0 || size.height <= 0) {
    return MakeInvalidArgumentError("image width and height must be positive; got ", size.width,
                                    " x ", size.height);
  }
  if (size.pixels() > kMaxTilePixels) {
    return MakeInvalidArgumentError("an image must have at most ", kMaxTilePixels / 1'000'000,
                                    " megapixels; got ", size.width, " x ", size.height);
  }
  return absl::OkStatus();
}

absl::StatusOr<ImageSize> ReadTileSize(const Tile& tile) {
  ImageSize size = tile.size;
  if (tile.encoding == ImageEncoding::kPng) size = ParsePngSize(tile.bytes);
  if (tile.encoding == ImageEncoding::kJpeg) size = ParseJpegSize(tile.bytes);
  if (tile.encoding != ImageEncoding::kRgb && (size.width <= 0 || size.height <= 0)) {
    return MakeInvalidArgumentError("the image is truncated, or is not in its declared encoding (",
                                    tile.encoding == ImageEncoding::kPng ? "PNG" : "JPEG", ")");
  }
  ABSL_RETURN_IF_ERROR(ValidateTileSize(size));
  if (tile.encoding == ImageEncoding::kRgb && std::ssize(tile.bytes) != size.pixels() * 3) {
    return MakeInvalidArgumentError("a ", size.width, " x ", size.height, " RGB image must have ",
                                    size.pixels() * 3, " bytes; got ", tile.bytes.size());
  }
  return size;
}

absl::StatusOr<RgbImage> DecodeTile(Tile tile) {
  if (tile.encoding != ImageEncoding::kRgb) return DecodeImage(tile.bytes);
  return RgbImage{.size = tile.size, .bytes = std::move(tile.bytes)};
}

absl::StatusOr<Tile> EncodeTile(RgbImage image, ImageEncoding encoding) {
  if (encoding == ImageEncoding::kRgb) return Tile::Raw(std::move(image));
  ABSL_ASSIGN_OR_RETURN(std::string bytes,
                        EncodeImage(image, encoding == ImageEncoding::kPng ? ".png" : ".jpg"));
  return Tile{.encoding = encoding, .size = image.size, .bytes = std::move(bytes)};
}

}  // namespace slideaug
