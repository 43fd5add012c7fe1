#include "core/transforms/stain/normalize.h"

#include <opencv2/imgproc.hpp>

#include "core/io/images/mat.h"
#include "core/io/images/synthetic.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

constexpr int kTissueSide = 64;

// Places `tissue` in the top-left corner of noisy glass.
RgbImage SurroundWithGlass(const RgbImage& tissue, int side, cv::RNG& generator) {
  RgbImage image = CreateWhiteImage({side, side});
  const int glass_level = generator.uniform(215, 256);
  const cv::Scalar glass(glass_level, glass_level - generator.uniform(0, 5), glass_level);
  generator.fill(AsMat(image), cv::RNG::UNIFORM, glass - cv::Scalar::all(3), glass);
  CopyOverlap(AsMat(tissue), {0, 0}, AsMat(image));
  return image;
}

template <typename Target>
class NormalizationTest : public testing::Test {};
using Targets = testing::Types<MacenkoStains, ReinhardStatistics>;
TYPED_TEST_SUITE(NormalizationTest, Targets);

TYPED_TEST(NormalizationTest, GlassIsUnchangedAndDoesNotAffectTissue) {
  cv::RNG generator(1);
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    const RgbImage tissue =
        GenerateSyntheticTissue({kTissueSide, kTissueSide}, seed, generator.uniform(0.7, 1.2));
    RgbImage normalized_tissue = tissue;
    ASSERT_TRUE(TypeParam().NormalizeImage(normalized_tissue));
    ASSERT_LT(ComputePsnr(normalized_tissue.bytes, tissue.bytes), 35);

    RgbImage actual = SurroundWithGlass(tissue, generator.uniform(80, 112), generator);
    const RgbImage expected = actual;
    CopyOverlap(AsMat(normalized_tissue), {0, 0}, AsMat(expected));
    ASSERT_TRUE(TypeParam().NormalizeImage(actual));
    EXPECT_LE(cv::norm(AsMat(actual), AsMat(expected), cv::NORM_INF), 1);
  }
}

TYPED_TEST(NormalizationTest, GlassInReferenceDoesNotAffectResult) {
  cv::RNG generator(2);
  const RgbImage reference = GenerateSyntheticTissue({kTissueSide, kTissueSide}, 0, 1.2);
  RgbImage expected = GenerateSyntheticTissue({kTissueSide, kTissueSide}, 1, 0.7);
  RgbImage actual = expected;
  ASSERT_TRUE(TypeParam::FromImage(reference).value().NormalizeImage(expected));
  ASSERT_TRUE(TypeParam::FromImage(SurroundWithGlass(reference, 160, generator))
                  .value()
                  .NormalizeImage(actual));
  EXPECT_LE(cv::norm(AsMat(actual), AsMat(expected), cv::NORM_INF), 1);
}

}  // namespace
}  // namespace slideaug
