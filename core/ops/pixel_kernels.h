#pragma once

// Kernels that change the format or the size of tiles; see kernels/launch.h.

#include <cstdint>
#include <type_traits>

#include "core/transforms/views/warp.h"

namespace slideaug {

// Contiguous (N, H, W, 3) or (N, 3, H, W) tiles.
template <typename T>
struct FormattedTiles {
  SLIDEAUG_HOST_DEVICE T& GetValue(int64_t tile, int pixel_index, int channel) const {
    return values[3 * tile * pixel_count + (is_channels_first ? channel * pixel_count + pixel_index
                                                              : 3 * pixel_index + channel)];
  }

  T* values;
  int pixel_count;
  bool is_channels_first;
};

// Grid: (tile, 1, pixel). Sets `is_invalid[tile]` if a value is out of range.
template <typename T>
struct ReadFormatKernel {
  FormattedTiles<T> tiles;
  uint8_t* pixels;
  uint8_t* is_invalid;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int /*unused*/, int index) const {
    for (int channel = 0; channel < 3; ++channel) {
      uint8_t& level = pixels[3 * (tile * tiles.pixel_count + index) + channel];
      if constexpr (std::is_same_v<T, uint8_t>) {
        level = tiles.GetValue(tile, index, channel);
      } else {
        const auto value = static_cast<float>(tiles.GetValue(tile, index, channel));
        if (!IsValidUnitValue(value)) is_invalid[tile] = 1;
        level = ConvertToLevel(value);
      }
    }
  }
};

// Grid: (tile, 1, pixel).
template <typename T>
struct WriteFormatKernel {
  const uint8_t* pixels;
  FormattedTiles<T> tiles;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int /*unused*/, int index) const {
    using Quotient = std::conditional_t<std::is_same_v<T, double>, double, float>;
    for (int channel = 0; channel < 3; ++channel) {
      const uint8_t level = pixels[3 * (tile * tiles.pixel_count + index) + channel];
      if constexpr (std::is_same_v<T, uint8_t>) {
        tiles.GetValue(tile, index, channel) = level;
      } else {
        tiles.GetValue(tile, index, channel) = static_cast<T>(static_cast<Quotient>(level) / 255);
      }
    }
  }
};

// Grid: (tile, output row, output column). Averages areas if the width decreases, and otherwise
// interpolates bilinearly.
struct ResizeTileKernel {
  const uint8_t* input;
  uint8_t* output;
  ImageSize input_size, output_size;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int y, int x) const {
    const uint8_t* image = input + 3 * tile * input_size.height * input_size.width;
    const Float3 levels =
        (output_size.width < input_size.width ? AverageArea(image, y, x) : Interpolate(image, y, x))
            .Map<RoundToLevel>();
    uint8_t* pixel = output + 3 * ((tile * output_size.height + y) * output_size.width + x);
    pixel[0] = static_cast<uint8_t>(levels.x);
    pixel[1] = static_cast<uint8_t>(levels.y);
    pixel[2] = static_cast<uint8_t>(levels.z);
  }

 private:
  SLIDEAUG_HOST_DEVICE Int3 GetLevels(const uint8_t* image, int64_t row, int64_t column) const {
    return LoadPixel(image + 3 * (row * input_size.width + column));
  }

  // The length that two pixels have in common, in units of 1 / output_length input pixels.
  static SLIDEAUG_HOST_DEVICE int64_t GetOverlap(int64_t input_index, int input_length,
                                                 int64_t output_index, int output_length) {
    return SelectMin((input_index + 1) * output_length, (output_index + 1) * input_length) -
           SelectMax(input_index * output_length, output_index * input_length);
  }

  SLIDEAUG_HOST_DEVICE Float3 AverageArea(const uint8_t* image, int64_t y, int64_t x) const {
    const int width = input_size.width;
    const int height = input_size.height;
    const int64_t first_column = x * width / output_size.width;
    Vector3<int64_t> sums{};
    for (int64_t row = y * height / output_size.height; row * output_size.height < (y + 1) * height;
         ++row) {
      for (int64_t column = first_column; column * output_size.width < (x + 1) * width; ++column) {
        sums = sums + GetLevels(image, row, column).Cast<int64_t>() *
                          (GetOverlap(row, height, y, output_size.height) *
                           GetOverlap(column, width, x, output_size.width));
      }
    }
    return sums.Cast<float>() * (1 / static_cast<float>(width * height));
  }

  static SLIDEAUG_HOST_DEVICE LinearAxis::Taps GetTaps(int input_length, int index,
                                                       int output_length) {
    const float ratio = static_cast<float>(input_length) / static_cast<float>(output_length);
    return LinearAxis{input_length, ratio}.GetTaps(index);
  }

  SLIDEAUG_HOST_DEVICE Float3 Interpolate(const uint8_t* image, int y, int x) const {
    const LinearAxis::Taps rows = GetTaps(input_size.height, y, output_size.height);
    const LinearAxis::Taps columns = GetTaps(input_size.width, x, output_size.width);
    return rows.Interpolate(
        columns.Interpolate(GetLevels(image, rows.first, columns.first).Cast<float>(),
                            GetLevels(image, rows.first, columns.second).Cast<float>()),
        columns.Interpolate(GetLevels(image, rows.second, columns.first).Cast<float>(),
                            GetLevels(image, rows.second, columns.second).Cast<float>()));
  }
};

}  // namespace slideaug
