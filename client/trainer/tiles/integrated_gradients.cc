#include "client/trainer/tiles/integrated_gradients.h"

#include "core/ops/images.h"
#include "core/runtime/aten.h"

namespace slideaug::trainer {

at::Tensor ComputeIntegratedGradients(
    const at::Tensor& image, absl::FunctionRef<at::Tensor(const at::Tensor&)> compute_scores) {
  constexpr int kStepCount = 64;
  constexpr int kBatchSize = 16;
  // The midpoint rule on the line from the baseline (alpha = 0) to the image (alpha = 1).
  const at::Tensor alphas =
      ((at::arange(kStepCount, image.options()) + 0.5) / kStepCount).view({-1, 1, 1, 1});
  at::Tensor gradient_sum = at::zeros_like(image);
  for (const at::Tensor& batch_alphas : alphas.split(kBatchSize)) {
    const at::Tensor interpolated_images = (batch_alphas * (image - 1) + 1).set_requires_grad(true);
    compute_scores(interpolated_images).sum().backward();
    gradient_sum += interpolated_images.grad().sum(0);
  }
  return gradient_sum * (image - 1) / kStepCount;
}

RgbImage RenderAttributionMap(const at::Tensor& image, const at::Tensor& attributions) {
  const at::Tensor magnitude = attributions.sum(0).abs();
  const at::Tensor brightness =
      1 - (magnitude / magnitude.quantile(0.99).clamp_min(1e-30)).clamp_max(1);
  const at::Tensor canvas = at::cat({image, brightness.expand_as(image)}, 2).permute({1, 2, 0});
  return ToImage((canvas * 255).round().to(at::kCPU, at::kByte).contiguous());
}

}  // namespace slideaug::trainer
