#include "core/base/random.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

namespace slideaug {
namespace {

using testing::AllOf;
using testing::Each;
using testing::FieldsAre;
using testing::Gt;
using testing::Lt;

// The expected values are Random123's known-answer vectors.
TEST(RandomTest, PhiloxMatchesKnownAnswers) {
  EXPECT_THAT(GeneratePhiloxBits(0, {0, 0, 0, 0}),
              FieldsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(
      GeneratePhiloxBits(0x299f31d0a4093822, {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}),
      FieldsAre(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1));
}

TEST(RandomTest, KeyDependsOnSeedNameAndEpoch) {
  std::set<uint64_t> keys;
  for (int seed = 0; seed < 10; ++seed) {
    for (int epoch = 0; epoch < 10; ++epoch) {
      for (const char* name : {"", "a", "b"}) keys.insert(DeriveRandomKey(seed, name, epoch));
    }
  }
  EXPECT_EQ(keys.size(), 300);
}

TEST(RandomTest, DrawRandomIndexIsUniform) {
  std::vector<int> histogram(7);
  for (int counter = 0; counter < 70'000; ++counter) ++histogram.at(DrawRandomIndex(1, counter, 7));
  EXPECT_THAT(histogram, Each(AllOf(Gt(9600), Lt(10'400))));
}

TEST(RandomTest, SampleRandomIndicesIsUniform) {
  std::vector<int> histogram(10);
  for (uint64_t key = 0; key < 10'000; ++key) {
    const std::vector<int64_t> indices = SampleRandomIndices(key, 3, 10);
    ASSERT_EQ(indices.size(), 3);
    for (const int64_t index : indices) ++histogram[index];
  }
  EXPECT_THAT(histogram, Each(AllOf(Gt(2800), Lt(3200))));
}

}  // namespace
}  // namespace slideaug
