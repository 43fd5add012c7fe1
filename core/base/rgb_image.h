#pragma once

#include <cstdint>
#include <string>

namespace slideaug {

struct ImageSize {
  int width = 0;
  int height = 0;

  int64_t pixels() const { return int64_t{width} * height; }
  bool operator==(const ImageSize&) const = default;
};

// Interleaved 8-bit RGB pixels in row-major order, top row first, without padding.
struct RgbImage {
  ImageSize size;
  std::string bytes;

  bool operator==(const RgbImage&) const = default;
};

enum class ImageEncoding : uint8_t { kRgb, kPng, kJpeg };

// An image in a request or response: raw RGB pixels of `size`, or a PNG or JPEG file's contents.
struct Tile {
  ImageEncoding encoding = ImageEncoding::kRgb;
  ImageSize size;
  std::string bytes;

  static Tile Raw(RgbImage image) { return {.size = image.size, .bytes = std::move(image.bytes)}; }
};

}  // namespace slideaug
