#include "core/transforms/views/filter.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "core/transforms/pixels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/transforms/views/filter.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace slideaug::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// SumColumns depends on a vector having at most two 128-bit blocks.
constexpr hn::CappedTag<uint8_t, 32> kBytes;
constexpr hn::Repartition<int8_t, decltype(kBytes)> kSignedBytes;
constexpr hn::Repartition<uint16_t, decltype(kBytes)> kSums;
constexpr hn::Repartition<int16_t, decltype(kBytes)> kShorts;
constexpr int kLaneCount = hn::MaxLanes(kBytes);
constexpr int kSumLaneCount = hn::MaxLanes(kSums);
using Sums = hn::Vec<decltype(kSums)>;

// The functions below unroll their taps for `kRadius`, unless it is this value.
constexpr int kAnyRadius = 0;

// In both loops, the last vector of a row overlaps the one before it.

template <int kRadius>
HWY_INLINE void SumColumns(ConstPixelSpan source, const Filter filter, int y,
                           uint16_t* HWY_RESTRICT sums) {
  const int radius = kRadius == kAnyRadius ? filter.radius : kRadius;
  std::array<const uint8_t*, Filter::kMaxRadius + 1> rows_above, rows_below;
  for (int offset = 0; offset <= radius; ++offset) {
    rows_above[offset] = source.GetRow(ReflectCoordinate(y - offset, source.size.height - 1));
    rows_below[offset] = source.GetRow(ReflectCoordinate(y + offset, source.size.height - 1));
  }
  const int64_t last_index = source.row_byte_count() - kLaneCount;
  for (int64_t next_index = 0; next_index < last_index + kLaneCount; next_index += kLaneCount) {
    const int64_t index = std::min(next_index, last_index);
    const auto centre = hn::LoadU(kBytes, rows_above[0] + index);
    const Sums centre_weight = hn::Set(kSums, filter.weights[0]);
    Sums low = hn::Mul(hn::ZipLower(kSums, centre, hn::Zero(kBytes)), centre_weight);
    Sums high = hn::Mul(hn::ZipUpper(kSums, centre, hn::Zero(kBytes)), centre_weight);
    for (int offset = 1; offset <= radius; ++offset) {
      const auto above = hn::LoadU(kBytes, rows_above[offset] + index);
      const auto below = hn::LoadU(kBytes, rows_below[offset] + index);
      const auto weight = hn::Set(kSignedBytes, static_cast<int8_t>(filter.weights[offset]));
      const auto low_pairs = hn::InterleaveLower(kBytes, above, below);
      const auto high_pairs = hn::InterleaveUpper(kBytes, above, below);
      low =
          hn::Add(low, hn::BitCast(kSums, hn::SatWidenMulPairwiseAdd(kShorts, low_pairs, weight)));
      high = hn::Add(high,
                     hn::BitCast(kSums, hn::SatWidenMulPairwiseAdd(kShorts, high_pairs, weight)));
    }
    // Interleaving works within 128-bit blocks.
    constexpr bool kHasTwoBlocks = kLaneCount == 32;
    hn::StoreU(kHasTwoBlocks ? hn::ConcatLowerLower(kSums, high, low) : low, kSums, sums + index);
    hn::StoreU(kHasTwoBlocks ? hn::ConcatUpperUpper(kSums, high, low) : high, kSums,
               sums + index + kSumLaneCount);
  }
}

// Equals Filter::FilterRow before its clamp.
template <int kRadius, bool kIsSharpening>
HWY_INLINE auto FilterLanes(const uint16_t* sums, const uint8_t* levels, const Filter& filter) {
  const int radius = kRadius == kAnyRadius ? filter.radius : kRadius;
  Sums sum = hn::Add(hn::Set(kSums, filter.GetTruncationBias() + (kIsSharpening ? 0 : 128)),
                     hn::MulHigh(hn::LoadU(kSums, sums), hn::Set(kSums, filter.weights[0] << 8)));
  for (int offset = 1; offset <= radius; ++offset) {
    const Sums mean =
        hn::AverageRound(hn::LoadU(kSums, sums - 3 * offset), hn::LoadU(kSums, sums + 3 * offset));
    sum = hn::Add(sum, hn::MulHigh(mean, hn::Set(kSums, filter.weights[offset] << 9)));
  }
  if constexpr (!kIsSharpening) return hn::BitCast(kShorts, hn::ShiftRight<8>(sum));
  const auto level = hn::PromoteTo(kShorts, hn::LoadU(hn::Half<decltype(kBytes)>(), levels));
  const auto detail = hn::MulFixedPoint15(
      hn::Sub(hn::ShiftLeft<7>(level), hn::BitCast(kShorts, hn::ShiftRight<1>(sum))),
      hn::Set(kShorts, filter.detail_gain));
  // The product is a rounding shift by 4 bits in one instruction.
  return hn::Add(level, hn::MulFixedPoint15(detail, hn::Set(kShorts, 1 << 11)));
}

// `sums` has room for a row and a border of `filter.radius` pixels on both sides. `filter` is a
// copy, so that the compiler can keep its weights in registers.
template <int kRadius, bool kIsSharpening>
void FilterImage(ConstPixelSpan source, const Filter filter, uint16_t* sums,
                 PixelSpan destination) {
  const int last_x = source.size.width - 1;
  const int64_t last_index = source.row_byte_count() - kLaneCount;
  for (int y = 0; y < source.size.height; ++y) {
    SumColumns<kRadius>(source, filter, y, sums);
    for (int offset = 1; offset <= filter.radius; ++offset) {
      for (const int x : {-offset, last_x + offset})
        std::memcpy(sums + 3 * x, sums + 3 * ReflectCoordinate(x, last_x), 3 * sizeof(uint16_t));
    }
    const uint8_t* levels = source.GetRow(y);
    uint8_t* row = destination.GetRow(y);
    for (int64_t next_index = 0; next_index < last_index + kLaneCount; next_index += kLaneCount) {
      const int64_t index = std::min(next_index, last_index);
      const int64_t middle = index + kSumLaneCount;
      const auto low = FilterLanes<kRadius, kIsSharpening>(sums + index, levels + index, filter);
      const auto high = FilterLanes<kRadius, kIsSharpening>(sums + middle, levels + middle, filter);
      hn::StoreU(hn::OrderedDemote2To(kBytes, low, high), kBytes, row + index);
    }
  }
}

void FilterNarrowImage(ConstPixelSpan source, const Filter& filter, uint16_t* sums,
                       PixelSpan destination) {
  for (int y = 0; y < source.size.height; ++y) {
    for (int index = 0; index < source.row_byte_count(); ++index)
      sums[index] = filter.SumColumn(source.data + index, source.size, y);
    for (int index = 0; index < source.row_byte_count(); ++index) {
      destination.GetRow(y)[index] =
          filter.FilterRow(sums + index % 3, source.size.width, index / 3, source.GetRow(y)[index]);
    }
  }
}

void ApplyFilterSimd(ConstPixelSpan source, const Filter& filter, uint16_t* sums,
                     PixelSpan destination) {
  if (source.row_byte_count() < kLaneCount)
    return FilterNarrowImage(source, filter, sums, destination);
  if (filter.is_sharpening) return FilterImage<2, true>(source, filter, sums, destination);
  switch (filter.radius) {
    case 2: return FilterImage<2, false>(source, filter, sums, destination);
    case 3: return FilterImage<3, false>(source, filter, sums, destination);
    case 4: return FilterImage<4, false>(source, filter, sums, destination);
    default: return FilterImage<kAnyRadius, false>(source, filter, sums, destination);
  }
}

}  // namespace
}  // namespace slideaug::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace slideaug {

HWY_EXPORT(ApplyFilterSimd);

std::vector<double> ComputeGaussianWeights(double sigma, int radius_in_sigmas) {
  const int radius = static_cast<int>(std::rint(2 * radius_in_sigmas * sigma + 1)) / 2;
  std::vector<double> weights(2 * radius + 1, 1);
  double sum = 1;
  for (int offset = 1; offset <= radius; ++offset) {
    const double weight = std::exp(-offset * offset / (2 * sigma * sigma));
    weights[radius - offset] = weights[radius + offset] = weight;
    sum += 2 * weight;
  }
  for (double& weight : weights) weight /= sum;
  return weights;
}

Filter Filter::FromSigma(float sigma) {
  const std::vector<double> exact_weights = ComputeGaussianWeights(sigma, /*radius_in_sigmas=*/3);
  const int full_radius = static_cast<int>(exact_weights.size() / 2);
  Filter filter{.weights = {256}};
  // Each rounding error is carried to the next weight inwards.
  double error = 0;
  for (int offset = full_radius; offset > 0; --offset) {
    const double weight = 256 * exact_weights[full_radius + offset] + error;
    filter.weights[offset] = static_cast<uint16_t>(std::rint(weight));
    error = weight - filter.weights[offset];
    filter.weights[0] -= 2 * filter.weights[offset];
    if (filter.weights[offset] > 0) filter.radius = std::max(filter.radius, offset);
  }
  return filter;
}

Filter Filter::FromSharpness(float factor) {
  return {.radius = 2,
          .is_sharpening = true,
          .detail_gain = static_cast<int16_t>(std::rint((factor - 1) * 4096)),
          .weights = {96, 64, 16}};
}

void ApplyFilter(ConstPixelSpan source, const Filter& filter, PixelSpan destination) {
  if (filter.radius == 0) {
    std::copy_n(source.data, source.byte_count(), destination.data);
    return;
  }
  constexpr size_t kAlignment = 64;
  constexpr int kBorderCount = 3 * Filter::kMaxRadius;
  std::vector<uint16_t> storage(source.row_byte_count() + 2 * kBorderCount + kAlignment);
  void* sums = &storage[kBorderCount];
  size_t slack = kAlignment;
  std::align(kAlignment, 0, sums, slack);
  HWY_DYNAMIC_DISPATCH(ApplyFilterSimd)(source, filter, static_cast<uint16_t*>(sums), destination);
}

}  // namespace slideaug
#endif
