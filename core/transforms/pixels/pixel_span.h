#pragma once

#include <cstdint>
#include <type_traits>

#include "core/base/rgb_image.h"

namespace slideaug {

// Pixels with the layout of an RgbImage, in memory that the span does not own.
template <typename Level>
struct BasicPixelSpan {
  using Image = std::conditional_t<std::is_const_v<Level>, const RgbImage, RgbImage>;

  BasicPixelSpan(Level* levels, ImageSize image_size) : data(levels), size(image_size) {}
  // NOLINTBEGIN(google-explicit-constructor): implicit, like the constructors of std::span
  BasicPixelSpan(Image& image)
      : data(reinterpret_cast<Level*>(image.bytes.data())), size(image.size) {}
  template <typename Other>
  BasicPixelSpan(BasicPixelSpan<Other> other) : data(other.data), size(other.size) {}
  // NOLINTEND(google-explicit-constructor)

  int64_t byte_count() const { return 3 * size.pixels(); }
  int64_t row_byte_count() const { return int64_t{3} * size.width; }
  Level* GetRow(int row) const { return data + row * row_byte_count(); }
  RgbImage ToImage() const {
    return {size, std::string(reinterpret_cast<const char*>(data), byte_count())};
  }

  Level* data;
  ImageSize size;
};

using PixelSpan = BasicPixelSpan<uint8_t>;
using ConstPixelSpan = BasicPixelSpan<const uint8_t>;

}  // namespace slideaug
