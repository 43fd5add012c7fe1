#pragma once

// Counter-based random number generation. Each value is a pure function of (key, counter), so it is
// independent of chunking, batch composition, thread scheduling and the device.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "core/base/host_device.h"

namespace slideaug {

// Derives the key of a random stream. `name` identifies the bag, tile set or purpose.
uint64_t DeriveRandomKey(uint64_t seed, std::string_view name, uint64_t epoch);

// Returns 48 bits of operating system entropy: exact as a JSON number and short enough to type.
uint64_t GenerateSeed();

// Returns element `counter` of the stream `key`, uniformly distributed in [0, upper_bound).
int64_t DrawRandomIndex(uint64_t key, uint64_t counter, int64_t upper_bound);

// Samples min(sample_count, total_count) indices from [0, total_count), uniformly and without
// replacement. The result is in ascending order.
std::vector<int64_t> SampleRandomIndices(uint64_t key, int64_t sample_count, int64_t total_count);

struct RandomBits {
  uint32_t a, b, c, d;
};

// Philox4x32-10 (Salmon et al., 2011).
SLIDEAUG_HOST_DEVICE RandomBits GeneratePhiloxBits(uint64_t key, RandomBits counter) {
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  RandomBits state = counter;
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const uint64_t product_a = uint64_t{0xD2511F53} * state.a;
    const uint64_t product_c = uint64_t{0xCD9E8D57} * state.c;
    state = {static_cast<uint32_t>(product_c >> 32) ^ state.b ^ key_low,
             static_cast<uint32_t>(product_c),
             static_cast<uint32_t>(product_a >> 32) ^ state.d ^ key_high,
             static_cast<uint32_t>(product_a)};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return state;
}

struct NormalPair {
  float first, second;
};

// Box-Muller transform. Uses series instead of libm's log, sin and cos so that calling loops
// vectorise.
SLIDEAUG_HOST_DEVICE NormalPair ApplyBoxMuller(uint32_t radius_bits, uint32_t angle_bits) {
  const float uniform =
      (static_cast<float>(static_cast<int32_t>(radius_bits >> 9)) + 0.5F) * 0x1p-23F;
  // uniform = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
  int32_t bits = 0;
  memcpy(&bits, &uniform, sizeof(bits));
  const int32_t exponent = (bits - 0x3F3504F3) >> 23;
  bits -= exponent * (1 << 23);
  float mantissa = 0;
  memcpy(&mantissa, &bits, sizeof(bits));
  const float r = (mantissa - 1) / (mantissa + 1);
  const float r2 = r * r;
  const float log = static_cast<float>(exponent) * 0.69314718F +
                    2 * r * (1 + r2 * (1.F / 3 + r2 * (1.F / 5 + r2 * (1.F / 7))));
  // The lowest bit of `angle_bits` selects the half circle, and the highest 24 bits select an angle
  // in [-pi/2, pi/2).
  const float radius =
      sqrtf(-2 * log) * static_cast<float>(1 - 2 * static_cast<int32_t>(angle_bits & 1));
  const float x =
      (static_cast<float>(static_cast<int32_t>(angle_bits >> 8)) * 0x1p-24F - 0.5F) * 3.14159265F;
  const float x2 = x * x;
  const float sin =
      x * (1 - x2 * (1.F / 6 - x2 * (1.F / 120 - x2 * (1.F / 5040 - x2 * (1.F / 362880)))));
  const float cos =
      1 - x2 * (1.F / 2 -
                x2 * (1.F / 24 - x2 * (1.F / 720 - x2 * (1.F / 40320 - x2 * (1.F / 3628800)))));
  return {radius * cos, radius * sin};
}

}  // namespace slideaug
