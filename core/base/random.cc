#include "core/base/random.h"

#include <random>

namespace slideaug {
namespace {

// Part of the seed contract: changing it changes the rows sampled for a given seed.
constexpr std::string_view kSamplingStreamName = "sample";

uint64_t MixIntoKey(uint64_t key, uint64_t value) {
  // The all-ones last word keeps these counters disjoint from those of the diffusion noise.
  const RandomBits bits = GeneratePhiloxBits(
      key, {static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32), 0, ~0U});
  return uint64_t{bits.b} << 32 | bits.a;
}

}  // namespace

uint64_t DeriveRandomKey(uint64_t seed, std::string_view name, uint64_t epoch) {
  uint64_t name_hash = 0xCBF29CE484222325;  // FNV-1a.
  for (const unsigned char byte : name) name_hash = (name_hash ^ byte) * 0x100000001B3;
  return MixIntoKey(MixIntoKey(seed, name_hash), epoch);
}

uint64_t GenerateSeed() {
  // Its constructor executes CPUID, which takes microseconds in a virtual machine.
  thread_local std::random_device device;
  return std::uniform_int_distribution<uint64_t>(0, (uint64_t{1} << 48) - 1)(device);
}

int64_t DrawRandomIndex(uint64_t key, uint64_t counter, int64_t upper_bound) {
  return static_cast<int64_t>(MixIntoKey(key, counter) % upper_bound);
}

std::vector<int64_t> SampleRandomIndices(uint64_t key, int64_t sample_count, int64_t total_count) {
  const uint64_t sampling_key = DeriveRandomKey(key, kSamplingStreamName, 0);
  std::vector<int64_t> indices;
  // Selection sampling (Knuth, Algorithm S).
  for (int64_t index = 0; index < total_count; ++index) {
    if (DrawRandomIndex(sampling_key, index, total_count - index) <
        sample_count - std::ssize(indices))
      indices.push_back(index);
  }
  return indices;
}

}  // namespace slideaug
