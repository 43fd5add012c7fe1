#pragma once

// Element-wise kernels that surround the matrix multiplications. launch.h defines how a kernel
// runs. The comment on each kernel gives the meaning of its three grid axes.

#include <cstdint>

#include "core/base/host_device.h"
#include "core/base/random.h"
#include "core/ops/kernels/row_noise.h"

namespace slideaug {

// The extents of a launch. The inner axis is contiguous in memory.
struct Grid {
  int outer_count, middle_count, inner_count;
};

// The widest load of one GPU thread.
inline constexpr int kPacketBytes = 16;

template <typename T>
struct alignas(kPacketBytes) Packet {
  static constexpr int kLaneCount = kPacketBytes / sizeof(T);
  T lanes[kLaneCount];  // NOLINT(modernize-avoid-c-arrays): std::array is not device code
};

// A view of (N, height + 2, width + 2, C) feature maps, which have a one-pixel border.
template <typename T>
struct FeatureMapView {
  Packet<T>* data;
  int height, width, packets_per_pixel;

  // `y` and `x` start at -1, on the border.
  SLIDEAUG_HOST_DEVICE Packet<T>* GetPixel(int image_index, int y, int x) const {
    return data + ((int64_t{image_index} * (height + 2) + y + 1) * (width + 2) + x + 1) *
                      packets_per_pixel;
  }
};

// Grid: (row, 1, width / 4). Generates standard normal values from each row's key and index.
struct NoiseKernel {
  const uint64_t* counters;
  float* noise;
  int64_t quarter_width;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t row, int /*unused*/, int column) const {
    const uint64_t bag_row_index = counters[2 * row + 1];
    const RandomBits bits =
        GeneratePhiloxBits(counters[2 * row], {static_cast<uint32_t>(bag_row_index),
                                               static_cast<uint32_t>(bag_row_index >> 32),
                                               static_cast<uint32_t>(column), 0});
    const NormalPair low_pair = ApplyBoxMuller(bits.a, bits.b);
    const NormalPair high_pair = ApplyBoxMuller(bits.c, bits.d);
    float* output = noise + row * 4 * quarter_width + column;
    output[0] = low_pair.first;
    output[quarter_width] = low_pair.second;
    output[2 * quarter_width] = high_pair.first;
    output[3 * quarter_width] = high_pair.second;
  }
};

// Grid: (row, 1, column pair). See GenerateHashedRowNoise.
struct HashedNoiseKernel {
  const uint64_t* counters;
  float* noise;
  int64_t pair_count;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t row, int /*unused*/, int pair_index) const {
    // A CPU computes the seed once per row.
    const NormalPair pair =
        HashedNormalNoise::Create(counters[2 * row], counters[2 * row + 1]).GetPair(pair_index);
    float* output = noise + 2 * (row * pair_count + pair_index);
    output[0] = pair.first;
    output[1] = pair.second;
  }
};

// Grid: (row, 1, column). See ScaleAndAddRowNoise.
struct ScaleAndAddNoiseKernel {
  const uint64_t* counters;
  const float* gains;
  const float* deviations;
  float* rows;
  int64_t width;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t row, int /*unused*/, int column) const {
    // A CPU computes this once per row.
    const auto noise =
        TriangularNoise::Create(counters[2 * row], counters[2 * row + 1], deviations[row]);
    float& value = rows[row * width + column];
    value = value * gains[row] + noise.GetValue(column);
  }
};

// The tanh approximation of GELU, written as x / (1 + 2^exponent). A polynomial replaces exp2 so
// that the calling loops vectorise.
SLIDEAUG_HOST_DEVICE float ComputeGelu(float x) {
  const float unclamped = x * (-2.3022082F - 0.10294324F * x * x);
  const float upper_clamped = unclamped < 60 ? unclamped : 60;
  const float exponent = upper_clamped > -60 ? upper_clamped : -60;
  const auto biased_exponent = static_cast<int32_t>(exponent + 127.5F);
  const float f = exponent - static_cast<float>(biased_exponent - 127);
  const int32_t bits = biased_exponent << 23;
  float integer_power = 0;
  memcpy(&integer_power, &bits, sizeof(bits));
  const float fractional_power =
      1 + f * (0.69314718F +
               f * (0.24022651F + f * (0.05550411F + f * (0.00961813F + f * 0.00133336F))));
  return x / (1 + integer_power * fractional_power);
}

// Grid: (row, 1, column). Applies GELU in place. CPU only.
struct GeluKernel {
  float* data;
  int64_t width;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t row, int /*unused*/, int column) const {
    data[row * width + column] = ComputeGelu(data[row * width + column]);
  }
};

// Grid: (outer index, output position, inner index). Resamples the middle axis of 8-bit data with
// Pillow's fixed-point arithmetic.
struct ResampleKernel {
  static constexpr int kFractionBitCount = 22;

  const uint8_t* input;
  uint8_t* output;
  // One row per output position: the first input position, the tap count, then the weights.
  const int32_t* filter_table;
  int64_t filter_stride, input_length, output_length, inner_count;

  SLIDEAUG_HOST_DEVICE void operator()(int outer_index, int position, int inner_index) const {
    const int32_t* filter = filter_table + position * filter_stride;
    const uint8_t* source =
        input + (outer_index * input_length + filter[0]) * inner_count + inner_index;
    int32_t sum = 1 << (kFractionBitCount - 1);
    for (int tap = 0; tap < filter[1]; ++tap) sum += source[tap * inner_count] * filter[2 + tap];
    sum = sum < 0 ? 0 : sum >> kFractionBitCount;
    output[(outer_index * output_length + position) * inner_count + inner_index] =
        static_cast<uint8_t>(sum > 255 ? 255 : sum);
  }
};

// Grid: (image, border pixel, packet). Fills each border pixel from the pixel that is `inset`
// pixels inside the edge.
struct BorderKernel {
  FeatureMapView<uint32_t> maps;
  int inset;

  SLIDEAUG_HOST_DEVICE int GetSourceCoordinate(int coordinate, int length) const {
    if (coordinate < 0) return inset;
    return coordinate == length ? length - 1 - inset : coordinate;
  }

  SLIDEAUG_HOST_DEVICE void operator()(int image_index, int border_index, int packet_index) const {
    // Consecutive indices are pairs of opposite pixels: first top and bottom, then left and right.
    const int pair_index = border_index / 2;
    const bool is_horizontal_edge = pair_index < maps.width + 2;
    const bool is_leading_edge = border_index % 2 == 0;
    const int y =
        is_horizontal_edge ? (is_leading_edge ? -1 : maps.height) : pair_index - maps.width - 2;
    const int x = is_horizontal_edge ? pair_index - 1 : (is_leading_edge ? -1 : maps.width);
    maps.GetPixel(image_index, y, x)[packet_index] =
        maps.GetPixel(image_index, GetSourceCoordinate(y, maps.height),
                      GetSourceCoordinate(x, maps.width))[packet_index];
  }
};

// Grid: (image and output row, input column, packet of a pixel pair). Transposes (N, H, W, 2, 2C)
// to (N, H, 2, W, 2C).
struct InterleaveKernel {
  const Packet<uint32_t>* input;
  Packet<uint32_t>* output;
  int64_t width, packets_per_pair;

  SLIDEAUG_HOST_DEVICE void operator()(int row, int x, int packet_index) const {
    output[(row * width + x) * packets_per_pair + packet_index] =
        input[((row / 2 * width + x) * 2 + row % 2) * packets_per_pair + packet_index];
  }
};

// Grid: (image and row, column, packet). 2 x 2 max pooling in ceil mode. The input follows a ReLU,
// and non-negative floats have the order of their bit patterns, so T is an integer type of the
// float's size.
template <typename T>
struct MaxPoolKernel {
  FeatureMapView<T> input, output;

  static SLIDEAUG_HOST_DEVICE Packet<T> ComputeMax(Packet<T> a, Packet<T> b) {
    for (int lane = 0; lane < Packet<T>::kLaneCount; ++lane)
      a.lanes[lane] = a.lanes[lane] > b.lanes[lane] ? a.lanes[lane] : b.lanes[lane];
    return a;
  }

  SLIDEAUG_HOST_DEVICE void operator()(int row, int x, int packet_index) const {
    const int image_index = row / output.height;
    const int y = row % output.height;
    const Packet<T>* top = input.GetPixel(image_index, 2 * y, 2 * x) + packet_index;
    const Packet<T>* bottom =
        input.GetPixel(image_index, 2 * y + (2 * y + 1 < input.height ? 1 : 0), 2 * x) +
        packet_index;
    const int right_offset = 2 * x + 1 < input.width ? input.packets_per_pixel : 0;
    output.GetPixel(image_index, y, x)[packet_index] = ComputeMax(
        ComputeMax(top[0], top[right_offset]), ComputeMax(bottom[0], bottom[right_offset]));
  }
};

// A network's input and output are 8-bit values minus this offset, which every dtype represents
// exactly.
inline constexpr float kPixelOffset = 128;

// Grid: (image and row, column, packet). Converts 8-bit pixels to feature maps.
template <typename T>
struct FromPixelsKernel {
  const uint8_t* pixels;
  FeatureMapView<T> output;
  int64_t height, width;
  // 1 if channels are ordered by colour, row and column of a 2 x 2 block; otherwise 0.
  int unshuffle_shift;

  SLIDEAUG_HOST_DEVICE void operator()(int row, int x, int packet_index) const {
    const int image_index = row / output.height;
    const int y = row % output.height;
    Packet<T> packet{};
    for (int lane = 0; lane < Packet<T>::kLaneCount; ++lane) {
      const int channel = packet_index * Packet<T>::kLaneCount + lane;
      const int color = channel >> (2 * unshuffle_shift);
      if (color >= 3) break;
      const int64_t source_y = (y << unshuffle_shift) + (channel >> 1 & unshuffle_shift);
      const int64_t source_x = (x << unshuffle_shift) + (channel & unshuffle_shift);
      const int64_t pixel_index =
          (image_index * height + (source_y < height ? source_y : height - 1)) * width +
          (source_x < width ? source_x : width - 1);
      packet.lanes[lane] =
          static_cast<T>(static_cast<float>(pixels[pixel_index * 3 + color]) - kPixelOffset);
    }
    output.GetPixel(image_index, y, x)[packet_index] = packet;
  }
};

// Grid: (image, row, column). Crops, clamps and rounds feature maps to 8-bit pixels, and flags the
// images that contain a non-finite value.
template <typename T>
struct ToPixelsKernel {
  FeatureMapView<T> input;
  uint8_t* pixels;
  uint8_t* non_finite_mask;
  int64_t height, width;
  int unshuffle_shift;

  SLIDEAUG_HOST_DEVICE void operator()(int image_index, int y, int x) const {
    const T* source = reinterpret_cast<const T*>(
                          input.GetPixel(image_index, y >> unshuffle_shift, x >> unshuffle_shift)) +
                      2 * (y & unshuffle_shift) + (x & unshuffle_shift);
    uint8_t* pixel = pixels + ((image_index * height + y) * width + x) * 3;
    for (int color = 0; color < 3; ++color) {
      const float value =
          static_cast<float>(source[color << (2 * unshuffle_shift)]) + kPixelOffset + 0.5F;
      if (!(fabsf(value) < INFINITY)) non_finite_mask[image_index] = 1;
      const float non_negative = value > 0 ? value : 0;
      pixel[color] = static_cast<uint8_t>(non_negative < 255 ? non_negative : 255);
    }
  }
};

// Grid: (image and row, row segment, packet). Sums the deltas from the image's first pixel, and
// their squares. The shifted origin avoids cancellation in the variance of a nearly uniform tile.
template <typename T>
struct RowMomentsKernel {
  static constexpr int kSegmentWidth = 32;
  static constexpr int kLaneCount = Packet<T>::kLaneCount;

  FeatureMapView<T> input;
  float* partial_sums;  // (N * H, segment_count, 2, C)
  int64_t segment_count;

  SLIDEAUG_HOST_DEVICE void operator()(int row, int segment_index, int packet_index) const {
    const int image_index = row / input.height;
    const Packet<T> origin = input.GetPixel(image_index, 0, 0)[packet_index];
    const Packet<T>* row_start = input.GetPixel(image_index, row % input.height, 0) + packet_index;
    float sums[kLaneCount] = {};         // NOLINT(modernize-avoid-c-arrays)
    float square_sums[kLaneCount] = {};  // NOLINT(modernize-avoid-c-arrays)
    const int segment_end = (segment_index + 1) * kSegmentWidth;
    const int end = segment_end < input.width ? segment_end : input.width;
    for (int64_t x = int64_t{segment_index} * kSegmentWidth; x < end; ++x) {
      const Packet<T> packet = row_start[x * input.packets_per_pixel];
      for (int lane = 0; lane < kLaneCount; ++lane) {
        const float delta =
            static_cast<float>(packet.lanes[lane]) - static_cast<float>(origin.lanes[lane]);
        sums[lane] += delta;
        square_sums[lane] += delta * delta;
      }
    }
    float* output =
        partial_sums +
        ((row * segment_count + segment_index) * 2 * input.packets_per_pixel + packet_index) *
            kLaneCount;
    for (int lane = 0; lane < kLaneCount; ++lane) {
      output[lane] = sums[lane];
      output[input.packets_per_pixel * kLaneCount + lane] = square_sums[lane];
    }
  }
};

// Grid: (image, pixel including the border, packet). Scales and shifts each channel of each image
// in place.
template <typename T>
struct AffineKernel {
  FeatureMapView<T> maps;
  const float* scale;
  const float* shift;

  SLIDEAUG_HOST_DEVICE void operator()(int image_index, int64_t pixel_index,
                                       int packet_index) const {
    Packet<T>& target =
        maps.GetPixel(image_index, -1, -1)[pixel_index * maps.packets_per_pixel + packet_index];
    Packet<T> packet = target;
    const int offset =
        (image_index * maps.packets_per_pixel + packet_index) * Packet<T>::kLaneCount;
    for (int lane = 0; lane < Packet<T>::kLaneCount; ++lane) {
      packet.lanes[lane] = static_cast<T>(
          static_cast<float>(packet.lanes[lane]) * scale[offset + lane] + shift[offset + lane]);
    }
    target = packet;
  }
};

}  // namespace slideaug
