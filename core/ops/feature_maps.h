#pragma once

// Feature maps are contiguous (N, H + 2, W + 2, C) tensors where C is a multiple of
// kChannelMultiple. The one-pixel border is reserved for padding: it is filled in place before a
// convolution, which avoids a copy of the whole map. Its values are unspecified until then.

#include <ATen/core/Tensor.h>

#include "core/base/rgb_image.h"
#include "core/runtime/device_executor.h"

namespace slideaug {

inline constexpr int64_t kChannelMultiple = 8;

// Converts uint8 (N, H, W, 3) to feature maps that contain value - kPixelOffset. If
// `unshuffle_factor` is 2 instead of 1, each block of 2 x 2 pixels is moved into the channels in
// the order of PyTorch's pixel_unshuffle, and the last row or column of an odd size is replicated.
at::Tensor ConvertPixelsToFeatureMaps(const at::Tensor& pixels, int unshuffle_factor,
                                      at::ScalarType dtype, DeviceExecutor& executor);

struct PixelBatch {
  at::Tensor pixels;           // uint8 (N, H, W, 3)
  at::Tensor non_finite_mask;  // uint8 (N): nonzero for each image that had a non-finite value.
};

// The inverse of ConvertPixelsToFeatureMaps, cropped to the top left `size` pixels.
PixelBatch ConvertFeatureMapsToPixels(const at::Tensor& maps, int unshuffle_factor, ImageSize size);

void ReflectBorder(const at::Tensor& maps);
void ReplicateBorder(const at::Tensor& maps);

// 2 x 2 max pooling in ceil mode. The values of `maps` must be non-negative.
at::Tensor ApplyMaxPooling(const at::Tensor& maps, DeviceExecutor& executor);

// Rearranges (N, H, W, 4C), with channels ordered by row phase, column phase and C, to
// (N, 2H, 2W, C).
at::Tensor InterleavePhases(const at::Tensor& phases, DeviceExecutor& executor);

// Float32 (N, C) tensors.
struct ChannelMoments {
  at::Tensor mean;
  at::Tensor variance;  // Unbiased.
};

ChannelMoments ComputeChannelMoments(const at::Tensor& maps);

// Computes maps * scale + shift in place. `scale` and `shift` are contiguous float32 (N, C).
void ApplyChannelAffine(const at::Tensor& maps, const at::Tensor& scale, const at::Tensor& shift);

}  // namespace slideaug
