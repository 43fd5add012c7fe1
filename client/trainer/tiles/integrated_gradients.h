#pragma once

#include "absl/functional/function_ref.h"
#include "core/base/rgb_image.h"
#include "core/runtime/tensors.h"

// In this file, `image` is float32 (3, H, W) with values in [0, 1].

namespace slideaug::trainer {

// Returns the attribution of each element of `image` by integrated gradients (Sundararajan et al.)
// with a white baseline. `compute_scores` maps a batch of images to one score per image. The
// attributions sum to the image's score minus the baseline's.
at::Tensor ComputeIntegratedGradients(
    const at::Tensor& image, absl::FunctionRef<at::Tensor(const at::Tensor&)> compute_scores);

// Draws `image` on the left and the magnitude of `attributions` on the right; darker is larger.
RgbImage RenderAttributionMap(const at::Tensor& image, const at::Tensor& attributions);

}  // namespace slideaug::trainer
