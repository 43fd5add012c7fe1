#pragma once

// The noise of the site and paired models. Each value is a function of the random key, the row's
// index in the bag and the column, on every device. One Philox block seeds a row, and a hash gives
// its values, which is four times as fast on a CPU as Philox alone.

#include <cstdint>

#include "core/base/host_device.h"
#include "core/base/random.h"

namespace slideaug {

// `stream_index` is the last counter word. NoiseKernel uses 0.
SLIDEAUG_HOST_DEVICE RandomBits GenerateRowSeed(uint64_t key, uint64_t row_index,
                                                uint32_t stream_index) {
  return GeneratePhiloxBits(key, {static_cast<uint32_t>(row_index),
                                  static_cast<uint32_t>(row_index >> 32), 0, stream_index});
}

// The finaliser of MurmurHash3, on a sequence with an odd stride.
SLIDEAUG_HOST_DEVICE uint32_t HashSequenceElement(uint32_t start, uint32_t stride, uint32_t index) {
  uint32_t bits = start + index * (stride | 1);
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

// One row's standard normal noise.
struct HashedNormalNoise {
  RandomBits seed;

  static SLIDEAUG_HOST_DEVICE HashedNormalNoise Create(uint64_t key, uint64_t row_index) {
    return {GenerateRowSeed(key, row_index, 2)};
  }

  // The values of the columns 2 * pair_index and 2 * pair_index + 1.
  SLIDEAUG_HOST_DEVICE NormalPair GetPair(uint32_t pair_index) const {
    return ApplyBoxMuller(HashSequenceElement(seed.a, seed.b, pair_index),
                          HashSequenceElement(seed.c, seed.d, pair_index));
  }
};

// One row's triangular noise, which is cheaper than normal noise and is independent of it.
struct TriangularNoise {
  uint32_t start, stride;
  float unit;  // The difference between neighbouring values.

  static SLIDEAUG_HOST_DEVICE TriangularNoise Create(uint64_t key, uint64_t row_index,
                                                     float deviation) {
    constexpr float kInverseDeviation = 2.4494897F * 0x1p-16F;  // sqrt(6) / 65536
    const RandomBits seed = GenerateRowSeed(key, row_index, 1);
    return {seed.a, seed.b, kInverseDeviation * deviation};
  }

  SLIDEAUG_HOST_DEVICE float GetValue(uint32_t column) const {
    const uint32_t bits = HashSequenceElement(start, stride, column);
    const auto difference = static_cast<int32_t>(bits >> 16) - static_cast<int32_t>(bits & 0xFFFF);
    return static_cast<float>(difference) * unit;
  }
};

}  // namespace slideaug
