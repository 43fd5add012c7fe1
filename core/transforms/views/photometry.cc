#include "core/transforms/views/photometry.h"

#include <algorithm>
#include <array>

#include "core/transforms/pixels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/transforms/views/photometry.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace slideaug::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<uint8_t> kBytes;
constexpr hn::ScalableTag<uint16_t> kShorts;
constexpr int kLaneCount = hn::MaxLanes(kBytes);
using Shorts = hn::Vec<decltype(kShorts)>;

// The levels at even and at odd addresses.
struct LevelPairs {
  Shorts even, odd;
};

// Applies `map` to one vector of bytes.
HWY_INLINE LevelPairs MapVector(const uint8_t* source, LevelMap map, uint8_t* destination) {
  const auto map_high_bytes = [&](Shorts levels) HWY_ATTR {
    Shorts values = hn::MulHigh(levels, hn::Set(kShorts, map.multiplier));
    values = hn::SaturatedAdd(values, hn::Set(kShorts, std::max(map.offset, 0)));
    values = hn::SaturatedSub(values, hn::Set(kShorts, std::max(-map.offset, 0)));
    // The product is a right shift, and is faster than a shift by a variable count.
    return hn::Min(hn::MulHigh(values, hn::Set(kShorts, 65536 >> map.shift)),
                   hn::Set(kShorts, 255));
  };
  const Shorts pairs = hn::BitCast(kShorts, hn::LoadU(kBytes, source));
  const LevelPairs result{map_high_bytes(hn::ShiftLeft<8>(pairs)),
                          map_high_bytes(hn::And(pairs, hn::Set(kShorts, 0xFF00)))};
  hn::StoreU(hn::BitCast(kBytes, hn::Or(result.even, hn::ShiftLeft<8>(result.odd))), kBytes,
             destination);
  return result;
}

// Returns the sum of each channel of the result.
Vector3<int64_t> MapAndSumLevels(ConstPixelSpan source, LevelMap map, uint8_t* destination) {
  // Across three vectors, each lane always holds the same channel.
  constexpr int kGroupSize = 3 * kLaneCount;
  constexpr int kMaxGroupCount = 256;  // Keeps the sums of a lane within 16 bits.
  std::array<int64_t, 3> channel_sums{};
  const int64_t vector_end = source.byte_count() / kGroupSize * kGroupSize;
  int64_t index = 0;
  while (index < vector_end) {
    std::array<LevelPairs, 3> sums;
    sums.fill({hn::Zero(kShorts), hn::Zero(kShorts)});
    for (const int64_t end = std::min(vector_end, index + kMaxGroupCount * kGroupSize);
         index < end;) {
      for (LevelPairs& sum : sums) {
        const LevelPairs levels = MapVector(source.data + index, map, destination + index);
        sum = {hn::Add(sum.even, levels.even), hn::Add(sum.odd, levels.odd)};
        index += kLaneCount;
      }
    }
    std::array<uint16_t, kGroupSize> lane_sums;
    for (int vector = 0; vector < 3; ++vector) {
      hn::StoreInterleaved2(sums[vector].even, sums[vector].odd, kShorts,
                            &lane_sums[vector * kLaneCount]);
    }
    for (int lane = 0; lane < kGroupSize; ++lane) channel_sums[lane % 3] += lane_sums[lane];
  }
  for (; index < source.byte_count(); ++index) {
    const int level = map.MapLevel(source.data[index]);
    destination[index] = level;
    channel_sums[index % 3] += level;
  }
  return {channel_sums[0], channel_sums[1], channel_sums[2]};
}

void AdjustBrightnessAndContrastSimd(ConstPixelSpan source, const ColourJitter& jitter,
                                     PixelSpan destination) {
  const Vector3<int64_t> sums = MapAndSumLevels(source, jitter.brightness_map, destination.data);
  const LevelMap map =
      jitter.CreateContrastMap(ColourJitter::ComputeLuma(sums), source.size.pixels());
  uint8_t* levels = destination.data;
  const uint8_t* end = levels + destination.byte_count();
  for (; end - levels >= kLaneCount; levels += kLaneCount) MapVector(levels, map, levels);
  for (; levels < end; ++levels) *levels = map.MapLevel(*levels);
}

}  // namespace
}  // namespace slideaug::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace slideaug {

HWY_EXPORT(AdjustBrightnessAndContrastSimd);

void AdjustBrightnessAndContrast(ConstPixelSpan source, const ColourJitter& jitter,
                                 PixelSpan destination) {
  HWY_DYNAMIC_DISPATCH(AdjustBrightnessAndContrastSimd)(source, jitter, destination);
}

}  // namespace slideaug
#endif
