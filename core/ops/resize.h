#pragma once

#include <ATen/core/Tensor.h>

#include "core/base/rgb_image.h"

namespace slideaug {

enum class ResizeFilter : uint8_t { kBilinear, kBicubic, kLanczos };

// The library whose fixed-point weights, and so whose exact result, a resize reproduces.
enum class ResizeReference : uint8_t { kPillow, kLibTorchCpu };

// Resizes contiguous uint8 (N, H, W, 3) images on their device, with antialiasing. The result is
// bit-identical to that of `reference` on every device. Returns `pixels` itself if it already has
// `size`. Neither OpenCV nor LibTorch provides an antialiased Lanczos filter, and LibTorch's
// filters accept uint8 only on a CPU.
at::Tensor ResizePixels(const at::Tensor& pixels, ImageSize size, ResizeFilter filter,
                        ResizeReference reference = ResizeReference::kPillow);

}  // namespace slideaug
