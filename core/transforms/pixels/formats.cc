#include "core/transforms/pixels/formats.h"

#include <algorithm>
#include <cstring>

#include "core/transforms/pixels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/transforms/pixels/formats.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace slideaug::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<uint8_t> kBytes;
constexpr hn::ScalableTag<int16_t> kShorts;
constexpr hn::ScalableTag<int32_t> kIntegers;
constexpr hn::ScalableTag<float> kFloats;
constexpr int kByteLaneCount = hn::MaxLanes(kBytes);
constexpr int kFloatLaneCount = hn::MaxLanes(kFloats);

// The functions on blocks take this many pixels, so they need no remainder loop.
constexpr int kBlockSize = PixelBlock::kPixelCount;
using BlockLevels = std::array<uint8_t, 3 * kBlockSize>;

void SplitBlock(const uint8_t* pixels, uint8_t* planes, int64_t plane_stride) {
  for (int index = 0; index < kBlockSize; index += kByteLaneCount) {
    hn::Vec<decltype(kBytes)> red, green, blue;
    hn::LoadInterleaved3(kBytes, pixels + 3 * index, red, green, blue);
    hn::StoreU(red, kBytes, planes + index);
    hn::StoreU(green, kBytes, planes + plane_stride + index);
    hn::StoreU(blue, kBytes, planes + 2 * plane_stride + index);
  }
}

void InterleaveBlock(const uint8_t* planes, int64_t plane_stride, uint8_t* pixels) {
  for (int index = 0; index < kBlockSize; index += kByteLaneCount) {
    hn::StoreInterleaved3(
        hn::LoadU(kBytes, planes + index), hn::LoadU(kBytes, planes + plane_stride + index),
        hn::LoadU(kBytes, planes + 2 * plane_stride + index), kBytes, pixels + 3 * index);
  }
}

HWY_INLINE auto LoadLevels(const uint8_t* levels) {
  const hn::Rebind<uint8_t, decltype(kFloats)> narrow_bytes;
  return hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, hn::LoadU(narrow_bytes, levels)));
}

// Saturates four vectors of integral floats to one vector of bytes.
template <typename Floats>
HWY_INLINE void StoreLevels(Floats a, Floats b, Floats c, Floats d, uint8_t* levels) {
  const auto low = hn::OrderedDemote2To(kShorts, hn::ConvertInRangeTo(kIntegers, a),
                                        hn::ConvertInRangeTo(kIntegers, b));
  const auto high = hn::OrderedDemote2To(kShorts, hn::ConvertInRangeTo(kIntegers, c),
                                         hn::ConvertInRangeTo(kIntegers, d));
  hn::StoreU(hn::OrderedDemote2To(kBytes, low, high), kBytes, levels);
}

template <typename T, typename Mask>
HWY_INLINE auto LoadScaledValues(const T* values, Mask& is_valid) {
  hn::Vec<decltype(kFloats)> floats;
  if constexpr (std::is_same_v<T, float>) {
    floats = hn::LoadU(kFloats, values);
  } else {
    floats = hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<T, decltype(kFloats)>(), values));
  }
  is_valid = hn::And(is_valid, hn::And(hn::Ge(floats, hn::Set(kFloats, kMinUnitValue)),
                                       hn::Le(floats, hn::Set(kFloats, kMaxUnitValue))));
  return hn::Round(hn::Mul(floats, hn::Set(kFloats, 255)));
}

// Converts kBlockSize values, and returns whether all are valid.
template <typename T>
bool QuantizeValues(const T* values, uint8_t* levels) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    std::memcpy(levels, values, kBlockSize);
    return true;
  } else if constexpr (std::is_same_v<T, double>) {
    std::array<float, kBlockSize> floats;
    std::copy_n(values, kBlockSize, floats.begin());
    return QuantizeValues(floats.data(), levels);
  } else {
    auto is_valid = hn::Not(hn::MaskFalse(kFloats));
    for (int index = 0; index < kBlockSize; index += kByteLaneCount) {
      const auto a = LoadScaledValues(values + index, is_valid);
      const auto b = LoadScaledValues(values + index + kFloatLaneCount, is_valid);
      const auto c = LoadScaledValues(values + index + 2 * kFloatLaneCount, is_valid);
      const auto d = LoadScaledValues(values + index + 3 * kFloatLaneCount, is_valid);
      StoreLevels(a, b, c, d, levels + index);
    }
    return hn::AllTrue(kFloats, is_valid);
  }
}

// Converts kBlockSize levels.
template <typename T>
void ExpandLevels(const uint8_t* HWY_RESTRICT levels, T* HWY_RESTRICT values) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    std::memcpy(values, levels, kBlockSize);
  } else if constexpr (std::is_same_v<T, double>) {
    for (int index = 0; index < kBlockSize; ++index) values[index] = levels[index] / 255.0;
  } else {
    // 1/255 in two parts. The product with the first is exact, so the sum equals the quotient.
    constexpr float kHighPart = 257.F / 65536;
    constexpr auto kLowPart = static_cast<float>(1.0 / 255 - kHighPart);
    for (int index = 0; index < kBlockSize; index += kFloatLaneCount) {
      const auto floats = LoadLevels(levels + index);
      const auto quotients = hn::MulAdd(floats, hn::Set(kFloats, kHighPart),
                                        hn::Mul(floats, hn::Set(kFloats, kLowPart)));
      const hn::Rebind<T, decltype(kFloats)> tag;
      if constexpr (std::is_same_v<T, float>) {
        hn::StoreU(quotients, tag, values + index);
      } else {
        hn::StoreU(hn::DemoteTo(tag, quotients), tag, values + index);
      }
    }
  }
}

// Where the three runs of kBlockSize values that make up a block are.
struct BlockLayout {
  BlockLayout(PixelFormat format, int64_t pixel_count)
      : is_planar(format.is_channels_first), run_stride(is_planar ? pixel_count : kBlockSize) {}

  int64_t GetOffset(int64_t pixel_index) const { return is_planar ? pixel_index : 3 * pixel_index; }

  bool is_planar;
  int64_t run_stride;
};

template <typename T>
bool ReadBlock(const T* values, BlockLayout layout, uint8_t* pixels) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    if (layout.is_planar) {
      InterleaveBlock(values, layout.run_stride, pixels);
      return true;
    }
  }
  HWY_ALIGN BlockLevels planes;
  uint8_t* levels = layout.is_planar ? planes.data() : pixels;
  bool is_valid = true;
  for (int run = 0; run < 3; ++run)
    is_valid &= QuantizeValues(values + run * layout.run_stride, levels + run * kBlockSize);
  if (layout.is_planar) InterleaveBlock(levels, kBlockSize, pixels);
  return is_valid;
}

template <typename T>
void WriteBlock(const uint8_t* pixels, BlockLayout layout, T* values) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    if (layout.is_planar) return SplitBlock(pixels, values, layout.run_stride);
  }
  HWY_ALIGN BlockLevels planes;
  if (layout.is_planar) SplitBlock(pixels, planes.data(), kBlockSize);
  const uint8_t* levels = layout.is_planar ? planes.data() : pixels;
  for (int run = 0; run < 3; ++run)
    ExpandLevels(levels + run * kBlockSize, values + run * layout.run_stride);
}

// Copies the values of `pixel_count` pixels between layouts that differ only in their stride.
template <typename T>
void CopyValues(const T* source, BlockLayout source_layout, int64_t pixel_count, T* destination,
                BlockLayout destination_layout) {
  for (int run = 0; run < (source_layout.is_planar ? 3 : 1); ++run) {
    std::copy_n(source + run * source_layout.run_stride, source_layout.GetOffset(pixel_count),
                destination + run * destination_layout.run_stride);
  }
}

template <typename T>
bool ReadTile(const T* values, PixelFormat format, PixelSpan destination) {
  const int64_t pixel_count = destination.size.pixels();
  const BlockLayout layout(format, pixel_count);
  bool is_valid = true;
  int64_t index = 0;
  for (; index + kBlockSize <= pixel_count; index += kBlockSize)
    is_valid &= ReadBlock(values + layout.GetOffset(index), layout, destination.data + 3 * index);
  if (index == pixel_count) return is_valid;
  const BlockLayout padded_layout(format, kBlockSize);
  std::array<T, 3 * kBlockSize> padded_values{};
  BlockLevels pixels;
  CopyValues(values + layout.GetOffset(index), layout, pixel_count - index, padded_values.data(),
             padded_layout);
  is_valid &= ReadBlock(padded_values.data(), padded_layout, pixels.data());
  std::copy_n(pixels.begin(), 3 * (pixel_count - index), destination.data + 3 * index);
  return is_valid;
}

template <typename T>
void WriteTile(ConstPixelSpan source, PixelFormat format, T* values) {
  const int64_t pixel_count = source.size.pixels();
  const BlockLayout layout(format, pixel_count);
  int64_t index = 0;
  for (; index + kBlockSize <= pixel_count; index += kBlockSize)
    WriteBlock(source.data + 3 * index, layout, values + layout.GetOffset(index));
  if (index == pixel_count) return;
  const BlockLayout padded_layout(format, kBlockSize);
  BlockLevels pixels{};
  std::array<T, 3 * kBlockSize> padded_values;
  std::copy_n(source.data + 3 * index, 3 * (pixel_count - index), pixels.begin());
  WriteBlock(pixels.data(), padded_layout, padded_values.data());
  CopyValues(padded_values.data(), padded_layout, pixel_count - index,
             values + layout.GetOffset(index), layout);
}

// Calls `function` with a value of the element type.
template <typename Function>
auto VisitElementType(DType dtype, Function function) {
  switch (dtype) {
    case DType::kFloat16: return function(hwy::float16_t());
    case DType::kBFloat16: return function(hwy::bfloat16_t());
    case DType::kFloat32: return function(0.F);
    case DType::kFloat64: return function(0.0);
    default: return function(uint8_t{0});
  }
}

bool ConvertFromFormatSimd(const std::byte* source, PixelFormat format, PixelSpan destination) {
  return VisitElementType(format.dtype, [&]<typename T>(T) {
    return ReadTile(reinterpret_cast<const T*>(source), format, destination);
  });
}

void ConvertToFormatSimd(ConstPixelSpan source, PixelFormat format, std::byte* destination) {
  VisitElementType(format.dtype, [&]<typename T>(T) {
    WriteTile(source, format, reinterpret_cast<T*>(destination));
  });
}

void LoadBlockSimd(const uint8_t* pixels, PixelBlock& block) {
  HWY_ALIGN BlockLevels planes;
  SplitBlock(pixels, planes.data(), kBlockSize);
  for (int channel = 0; channel < 3; ++channel) {
    for (int index = 0; index < kBlockSize; index += kFloatLaneCount) {
      hn::Store(LoadLevels(&planes[channel * kBlockSize + index]), kFloats,
                &block.planes[channel][index]);
    }
  }
}

void StoreBlockSimd(const PixelBlock& block, uint8_t* pixels) {
  HWY_ALIGN BlockLevels planes;
  for (int channel = 0; channel < 3; ++channel) {
    for (int index = 0; index < kBlockSize; index += kByteLaneCount) {
      const float* levels = &block.planes[channel][index];
      StoreLevels(hn::Load(kFloats, levels), hn::Load(kFloats, levels + kFloatLaneCount),
                  hn::Load(kFloats, levels + 2 * kFloatLaneCount),
                  hn::Load(kFloats, levels + 3 * kFloatLaneCount),
                  &planes[channel * kBlockSize + index]);
    }
  }
  InterleaveBlock(planes.data(), kBlockSize, pixels);
}

}  // namespace
}  // namespace slideaug::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace slideaug {

HWY_EXPORT(ConvertFromFormatSimd);
HWY_EXPORT(ConvertToFormatSimd);
HWY_EXPORT(LoadBlockSimd);
HWY_EXPORT(StoreBlockSimd);

bool ConvertFromFormat(const std::byte* source, PixelFormat format, PixelSpan destination) {
  return HWY_DYNAMIC_DISPATCH(ConvertFromFormatSimd)(source, format, destination);
}

void ConvertToFormat(ConstPixelSpan source, PixelFormat format, std::byte* destination) {
  HWY_DYNAMIC_DISPATCH(ConvertToFormatSimd)(source, format, destination);
}

void PixelBlock::Load(ConstPixelSpan source, int64_t first_pixel_index) {
  const uint8_t* pixels = source.data + 3 * first_pixel_index;
  std::array<uint8_t, 3 * kPixelCount> padded_pixels;
  if (const int64_t count = source.size.pixels() - first_pixel_index; count < kPixelCount) {
    padded_pixels.fill(255);
    std::copy_n(pixels, 3 * count, padded_pixels.begin());
    pixels = padded_pixels.data();
  }
  HWY_DYNAMIC_DISPATCH(LoadBlockSimd)(pixels, *this);
}

void PixelBlock::Store(PixelSpan destination, int64_t first_pixel_index) const {
  uint8_t* pixels = destination.data + 3 * first_pixel_index;
  std::array<uint8_t, 3 * kPixelCount> padded_pixels;
  const int64_t count = destination.size.pixels() - first_pixel_index;
  HWY_DYNAMIC_DISPATCH(StoreBlockSimd)(*this, count < kPixelCount ? padded_pixels.data() : pixels);
  if (count < kPixelCount) std::copy_n(padded_pixels.begin(), 3 * count, pixels);
}

}  // namespace slideaug
#endif
