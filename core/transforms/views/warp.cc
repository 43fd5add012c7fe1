#include "core/transforms/views/warp.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/transforms/pixels/simd_targets.h"
#include "core/transforms/views/nearest_sources.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/transforms/views/warp.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace slideaug::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Assembling a vector from single loads limits the speed, so wider vectors would gain nothing.
constexpr hn::CappedTag<uint8_t, 32> kBytes;
constexpr hn::Repartition<int8_t, decltype(kBytes)> kSignedBytes;
constexpr hn::Repartition<int16_t, decltype(kBytes)> kShorts;
constexpr hn::Repartition<int32_t, decltype(kBytes)> kIntegers;
constexpr hn::Repartition<float, decltype(kBytes)> kFloats;
constexpr hn::Repartition<uint64_t, decltype(kBytes)> kWords;
constexpr int kLaneCount = hn::MaxLanes(kIntegers);
using Integers = hn::Vec<decltype(kIntegers)>;

// The image is warped in vertical strips of at most this many columns.
constexpr int kStripWidth = 256;

template <typename T>
struct alignas(64) StripRow {
  std::array<T, kStripWidth> x, y;
};

int RoundUpToLanes(int count) { return (count + kLaneCount - 1) / kLaneCount * kLaneCount; }

// Equals ReflectCoordinate, for a positive `last`.
HWY_INLINE Integers ReflectCoordinates(Integers coordinates, int last, float inverse_period) {
  const Integers period = hn::Set(kIntegers, 2 * last);
  const auto quotient =
      hn::Mul(hn::ConvertTo(kFloats, coordinates), hn::Set(kFloats, inverse_period));
  // The rounding error of the quotient is far below 1, so the distance is at most one period.
  const Integers distance = hn::Abs(
      hn::Sub(coordinates, hn::Mul(hn::ConvertInRangeTo(kIntegers, hn::Round(quotient)), period)));
  return hn::Min(distance, hn::Abs(hn::Sub(period, distance)));
}

HWY_INLINE auto BroadcastWord(const uint8_t* bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return hn::Set(kWords, word);
}

// Loads 8 bytes at each offset. The gather instructions are slower than this on most CPUs.
HWY_INLINE auto GatherWords(const uint8_t* base, const int32_t* offsets) {
  const auto low = hn::OddEven(BroadcastWord(base + offsets[1]), BroadcastWord(base + offsets[0]));
  if constexpr (hn::MaxLanes(kWords) == 2) return hn::BitCast(kBytes, low);
  const auto high = hn::OddEven(BroadcastWord(base + offsets[3]), BroadcastWord(base + offsets[2]));
  return hn::BitCast(kBytes, hn::ConcatUpperLower(kWords, high, low));
}

// Returns four 16-bit lanes for each of kLaneCount / 2 pixels: red, green, blue and padding.
HWY_INLINE auto InterpolatePixels(const uint8_t* top, const uint8_t* bottom, const int32_t* offsets,
                                  const uint32_t* weights) {
  const auto packed_weights = hn::BitCast(
      kBytes, hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint32_t, decltype(kWords)>(), weights)));
  const auto first_pair =
      hn::Dup128VecFromValues(kBytes, 0, 1, 0, 1, 0, 1, 0, 1, 8, 9, 8, 9, 8, 9, 8, 9);
  const auto channel_pairs =
      hn::Dup128VecFromValues(kBytes, 0, 3, 1, 4, 2, 5, 0, 0, 8, 11, 9, 12, 10, 13, 0, 0);
  const auto two = hn::Set(kBytes, 2);
  const auto column_weights =
      hn::BitCast(kSignedBytes, hn::TableLookupBytes(packed_weights, first_pair));
  const auto bottom_weight =
      hn::BitCast(kShorts, hn::TableLookupBytes(packed_weights, hn::Add(first_pair, two)));
  const auto top_sums = hn::SatWidenMulPairwiseAdd(
      kShorts, hn::TableLookupBytes(GatherWords(top, offsets), channel_pairs), column_weights);
  const auto bottom_sums = hn::SatWidenMulPairwiseAdd(
      kShorts, hn::TableLookupBytes(GatherWords(bottom, offsets), hn::Add(channel_pairs, two)),
      column_weights);
  // The product drops only bits that the final shift would drop, so this equals SampleBilinear.
  const auto sums = hn::Add(
      top_sums, hn::MulHigh(hn::ShiftLeft<2>(hn::Sub(bottom_sums, top_sums)), bottom_weight));
  // The product is a rounding shift in one instruction.
  return hn::MulFixedPoint15(sums, hn::Set(kShorts, (1 << 15) / kSubpixelCount));
}

// `positions` is initialised up to RoundUpToLanes(count).
void SampleRow(ConstPixelSpan source, const StripRow<int32_t>& positions, int count,
               uint8_t* destination) {
  const auto [width, height] = source.size;
  if (width == 1 || height == 1) {
    for (int index = 0; index < count; ++index) {
      const Int3 levels =
          SampleBilinear(source.data, source.size, {}, {positions.x[index], positions.y[index]});
      std::ranges::copy(std::array{levels.x, levels.y, levels.z}, destination + 3 * index);
    }
    return;
  }

  HWY_ALIGN std::array<int32_t, kStripWidth> offsets;
  // The left and right weights in one byte each, and the bottom weight times 512 in two bytes.
  HWY_ALIGN std::array<uint32_t, kStripWidth> weights;
  const PixelPosition last{(width - 1) * kSubpixelCount, (height - 1) * kSubpixelCount};
  const float inverse_period_x = 0.5F / static_cast<float>(last.x);
  const float inverse_period_y = 0.5F / static_cast<float>(last.y);
  for (int index = 0; index < count; index += kLaneCount) {
    const Integers x =
        ReflectCoordinates(hn::Load(kIntegers, &positions.x[index]), last.x, inverse_period_x);
    const Integers y =
        ReflectCoordinates(hn::Load(kIntegers, &positions.y[index]), last.y, inverse_period_y);
    // A position on the last column or row is the far end of the preceding interval.
    const Integers column =
        hn::Min(hn::ShiftRight<kSubpixelBitCount>(x), hn::Set(kIntegers, width - 2));
    const Integers row =
        hn::Min(hn::ShiftRight<kSubpixelBitCount>(y), hn::Set(kIntegers, height - 2));
    const Integers pixel_index = hn::MulAdd(row, hn::Set(kIntegers, width), column);
    hn::Store(hn::Add(pixel_index, hn::Add(pixel_index, pixel_index)), kIntegers, &offsets[index]);
    const Integers right = hn::Sub(x, hn::ShiftLeft<kSubpixelBitCount>(column));
    const Integers bottom = hn::Sub(y, hn::ShiftLeft<kSubpixelBitCount>(row));
    const Integers packed = hn::Or3(hn::Sub(hn::Set(kIntegers, kSubpixelCount), right),
                                    hn::ShiftLeft<8>(right), hn::ShiftLeft<25>(bottom));
    const hn::RebindToUnsigned<decltype(kIntegers)> unsigned_integers;
    hn::Store(hn::BitCast(unsigned_integers, packed), unsigned_integers, &weights[index]);
  }

  // A load is 2 bytes longer than a pair of pixels. In the bottom row those bytes precede the pair,
  // so no load leaves the image.
  const uint8_t* bottom = source.GetRow(1) - 2;
  std::array<uint8_t, 3 * kStripWidth + 4> pixels;
  for (int index = 0; index < count; index += kLaneCount) {
    const int middle = index + kLaneCount / 2;
    const auto levels = hn::TableLookupBytes(
        hn::OrderedDemote2To(
            kBytes, InterpolatePixels(source.data, bottom, &offsets[index], &weights[index]),
            InterpolatePixels(source.data, bottom, &offsets[middle], &weights[middle])),
        hn::Dup128VecFromValues(kBytes, 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0));
    const hn::Full128<uint8_t> block;
    hn::StoreU(hn::ExtractBlock<0>(levels), block, &pixels[3 * index]);
    if constexpr (kLaneCount == 8)
      hn::StoreU(hn::ExtractBlock<kLaneCount / 8>(levels), block, &pixels[3 * middle]);
  }
  std::memcpy(destination, pixels.data(), 3 * count);
}

// Calls `visit_row(first_pixel, positions, count)` for each row of each strip, with the source
// positions of its `count` output pixels.
void VisitSourcePositions(ImageSize size, const AffineMap& map, const auto& visit_row) {
  StripRow<int32_t> column_terms;
  StripRow<int32_t> positions;
  for (int first_x = 0; first_x < size.width; first_x += kStripWidth) {
    const int count = std::min(kStripWidth, size.width - first_x);
    const int padded_count = RoundUpToLanes(count);
    for (int index = 0; index < padded_count; ++index) {
      const PixelPosition term = map.GetColumnTerm(first_x + index);
      column_terms.x[index] = term.x;
      column_terms.y[index] = term.y;
    }
    for (int y = 0; y < size.height; ++y) {
      const PixelPosition row_term = map.GetRowTerm(y);
      for (int index = 0; index < padded_count; ++index) {
        positions.x[index] = AffineMap::AddTerms(column_terms.x[index], row_term.x);
        positions.y[index] = AffineMap::AddTerms(column_terms.y[index], row_term.y);
      }
      visit_row(PixelPosition{first_x, y}, positions, count);
    }
  }
}

void VisitSourcePositions(ImageSize size, const Displacement* cells, const auto& visit_row) {
  const ElasticGrid grid = ElasticGrid::FromImageSize(size);
  std::array<LinearAxis::Taps, kStripWidth> column_taps;
  StripRow<float> top;
  StripRow<float> bottom;
  StripRow<int32_t> positions;
  for (int first_x = 0; first_x < size.width; first_x += kStripWidth) {
    const int count = std::min(kStripWidth, size.width - first_x);
    const int padded_count = RoundUpToLanes(count);
    for (int index = 0; index < padded_count; ++index)
      column_taps[index] = grid.columns.GetTaps(first_x + index);
    const auto interpolate_row = [&](int row, StripRow<float>& result) HWY_ATTR {
      for (int index = 0; index < padded_count; ++index) {
        const Displacement displacement = grid.InterpolateRow(cells, row, column_taps[index]);
        result.x[index] = displacement.x;
        result.y[index] = displacement.y;
      }
    };
    interpolate_row(0, bottom);
    for (int y = 0, top_row = -1; y < size.height; ++y) {
      const LinearAxis::Taps taps = grid.rows.GetTaps(y);
      while (top_row < taps.first) {
        top = bottom;
        interpolate_row(std::min(++top_row + 1, grid.rows.cell_count - 1), bottom);
      }
      for (int index = 0; index < padded_count; ++index) {
        positions.x[index] = ElasticGrid::AddDisplacement(
            first_x + index, taps.Interpolate(top.x[index], bottom.x[index]));
        positions.y[index] =
            ElasticGrid::AddDisplacement(y, taps.Interpolate(top.y[index], bottom.y[index]));
      }
      visit_row(PixelPosition{first_x, y}, positions, count);
    }
  }
}

template <typename Map>
void WarpImage(ConstPixelSpan source, const Map& map, PixelSpan destination) {
  VisitSourcePositions(
      source.size, map,
      [&](PixelPosition first_pixel, const StripRow<int32_t>& positions, int count) HWY_ATTR {
        SampleRow(source, positions, count, destination.GetRow(first_pixel.y) + 3 * first_pixel.x);
      });
}

// Reflects and rounds as SampleBilinear does, so the result is its neighbour of the largest weight.
HWY_INLINE Integers FindNearestPixels(const int32_t* coordinates, int length) {
  if (length == 1) return hn::Zero(kIntegers);
  const int last = (length - 1) * kSubpixelCount;
  const Integers reflected =
      ReflectCoordinates(hn::Load(kIntegers, coordinates), last, 0.5F / static_cast<float>(last));
  return hn::ShiftRight<kSubpixelBitCount>(
      hn::Add(reflected, hn::Set(kIntegers, kSubpixelCount / 2)));
}

template <typename Map>
void VisitNearestSources(ImageSize size, const Map& map, NearestSourceVisitor visit_run) {
  HWY_ALIGN std::array<int32_t, kStripWidth> indices;
  VisitSourcePositions(
      size, map,
      [&](PixelPosition first_pixel, const StripRow<int32_t>& positions, int count) HWY_ATTR {
        for (int index = 0; index < count; index += kLaneCount) {
          hn::Store(hn::MulAdd(FindNearestPixels(&positions.y[index], size.height),
                               hn::Set(kIntegers, size.width),
                               FindNearestPixels(&positions.x[index], size.width)),
                    kIntegers, &indices[index]);
        }
        visit_run(first_pixel.y * size.width + first_pixel.x, std::span(indices).first(count));
      });
}

void WarpAffineSimd(ConstPixelSpan source, const AffineMap& map, PixelSpan destination) {
  WarpImage(source, map, destination);
}

void WarpElasticSimd(ConstPixelSpan source, const Displacement* cells, PixelSpan destination) {
  WarpImage(source, cells, destination);
}

void VisitAffineSourcesSimd(ImageSize size, const AffineMap& map, NearestSourceVisitor visit_run) {
  VisitNearestSources(size, map, visit_run);
}

void VisitElasticSourcesSimd(ImageSize size, const Displacement* cells,
                             NearestSourceVisitor visit_run) {
  VisitNearestSources(size, cells, visit_run);
}

}  // namespace
}  // namespace slideaug::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace slideaug {

HWY_EXPORT(WarpAffineSimd);
HWY_EXPORT(WarpElasticSimd);
HWY_EXPORT(VisitAffineSourcesSimd);
HWY_EXPORT(VisitElasticSourcesSimd);

void WarpAffine(ConstPixelSpan source, const AffineMap& map, PixelSpan destination) {
  HWY_DYNAMIC_DISPATCH(WarpAffineSimd)(source, map, destination);
}

void WarpElastic(ConstPixelSpan source, uint64_t seed, PixelSpan destination) {
  const std::vector<Displacement> cells = CreateElasticField(source.size, seed);
  HWY_DYNAMIC_DISPATCH(WarpElasticSimd)(source, cells.data(), destination);
}

void VisitAffineSources(ImageSize size, const AffineMap& map, NearestSourceVisitor visit_run) {
  HWY_DYNAMIC_DISPATCH(VisitAffineSourcesSimd)(size, map, visit_run);
}

void VisitElasticSources(ImageSize size, uint64_t seed, NearestSourceVisitor visit_run) {
  const std::vector<Displacement> cells = CreateElasticField(size, seed);
  HWY_DYNAMIC_DISPATCH(VisitElasticSourcesSimd)(size, cells.data(), visit_run);
}

}  // namespace slideaug
#endif
