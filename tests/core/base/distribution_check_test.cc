#include "core/base/distribution_check.h"

#include <algorithm>
#include <functional>
#include <random>

#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

constexpr size_t kWidth = 256;
constexpr size_t kAxisCount = FeatureDistribution::kAxisCount;

// Standardised features whose principal axes are disjoint groups of 16 features, with 60% of the
// variance. The parameter is the seed.
class DistributionCheckTest : public testing::TestWithParam<int> {
 protected:
  using RowTransform = std::function<void(int row_index, std::vector<float>& row)>;

  DistributionCheckTest() {
    std::vector<float> axes(kWidth * kAxisCount);
    for (size_t i = 0; i < kWidth; ++i) axes[i * kAxisCount + i / 16] = 0.25;
    reference_.SetPrincipalAxes(axes, std::vector<float>(kAxisCount, 0.6F / kAxisCount));
  }

  std::vector<float> DrawVector(size_t size, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> values(size);
    for (float& value : values) value = normal(generator_);
    return values;
  }

  absl::Status CheckBag(const RowTransform& transform, int row_count = 32) {
    DistributionCheck check(reference_);
    for (int row_index = 0; row_index < row_count; ++row_index) {
      const std::vector<float> factors = DrawVector(kAxisCount, std::sqrt(0.6F));
      std::vector<float> row = DrawVector(kWidth, std::sqrt(0.4F));
      for (size_t i = 0; i < kWidth; ++i) row[i] += mean_[i] + factors[i / 16];
      transform(row_index, row);
      check.AddRow(row);
    }
    return check.GetStatus();
  }

  // Multiplies the first `row_count` rows by `factor`.
  static RowTransform ScaleRows(float factor, int row_count = 32) {
    return [=](int row_index, std::vector<float>& row) {
      for (float& value : row) value *= row_index < row_count ? factor : 1;
    };
  }

  std::mt19937 generator_{static_cast<uint32_t>(GetParam())};
  const std::vector<float> mean_ = DrawVector(kWidth, 1);
  FeatureDistribution reference_{mean_, std::vector<float>(kWidth, 1)};
};

TEST_P(DistributionCheckTest, AcceptsSiteShiftPaddingAndOutliers) {
  const std::vector<float> shift = DrawVector(kWidth, 1.5);
  RequireOk(CheckBag([&](int /*row_index*/, std::vector<float>& row) {
    std::ranges::transform(row, shift, row.begin(), std::plus());
  }));
  RequireOk(CheckBag(ScaleRows(0, 20)));
  RequireOk(CheckBag(ScaleRows(50, 8)));
  RequireOk(CheckBag(ScaleRows(4), /*row_count=*/3));
}

TEST_P(DistributionCheckTest, RejectsOtherNormalisation) {
  for (const float factor : {0.04F, 0.3F, 3.F})
    EXPECT_THAT(CheckBag(ScaleRows(factor)), HasInvalidArgumentError("median norm"));
  EXPECT_THAT(CheckBag(ScaleRows(0.04F), /*row_count=*/1), HasInvalidArgumentError("median norm"));
}

TEST_P(DistributionCheckTest, RejectsOtherEncoderWithEqualNorm) {
  EXPECT_THAT(CheckBag([&](int /*row_index*/, std::vector<float>& row) {
                // The same signed permutation for every row.
                std::mt19937 generator(GetParam());
                std::ranges::shuffle(row, generator);
                for (float& value : row) value *= generator() % 2 == 0 ? 1 : -1;
              }),
              HasInvalidArgumentError("other directions"));

  const FeatureDistribution narrow_reference(mean_, std::vector<float>(kWidth, 0.1F));
  DistributionCheck check(narrow_reference);
  for (int i = 0; i < 32; ++i) check.AddRow(DrawVector(kWidth, 1));
  EXPECT_THAT(check.GetStatus(), HasInvalidArgumentError("standard deviations"));
}

TEST_P(DistributionCheckTest, DetectsExtremeRow) {
  std::vector<float> row = DrawVector(kWidth, 30);
  EXPECT_FALSE(reference_.IsExtremeRow(row));
  row[7] = 3e37F;
  EXPECT_TRUE(reference_.IsExtremeRow(row));
}

INSTANTIATE_TEST_SUITE_P(Seeds, DistributionCheckTest, testing::Range(0, 5));

}  // namespace
}  // namespace slideaug
