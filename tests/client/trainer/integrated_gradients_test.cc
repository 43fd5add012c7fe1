#include "client/trainer/tiles/integrated_gradients.h"

#include <gtest/gtest.h>

#include "core/ops/noise.h"
#include "core/runtime/aten.h"

namespace slideaug::trainer {
namespace {

TEST(IntegratedGradientsTest, AttributionsSumToScoreDifference) {
  const at::Tensor image = at::rand({3, 5, 5}, CreateSeededGenerator(c10::kCPU, 0));
  const auto compute_scores = [](const at::Tensor& images) { return images.pow(3).sum({1, 2, 3}); };
  constexpr double kWhiteImageScore = 3 * 5 * 5;
  EXPECT_NEAR(ComputeIntegratedGradients(image, compute_scores).sum().item<double>(),
              image.pow(3).sum().item<double>() - kWhiteImageScore, 0.01);
}

}  // namespace
}  // namespace slideaug::trainer
