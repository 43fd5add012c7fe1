#pragma once

#include <span>

#include "core/base/rgb_image.h"
#include "core/runtime/device_executor.h"

namespace slideaug {

// Copies images of equal size to the device of `executor`, as uint8 (N, H, W, 3).
at::Tensor UploadImages(std::span<const RgbImage* const> images, const DeviceExecutor& executor);

// Returns a uint8 (1, H, W, 3) tensor that aliases the bytes of `image` and must not be modified.
at::Tensor ViewImageAsTensor(const RgbImage& image);

// `pixels` is (N, H, W, 3).
ImageSize GetImageSize(const at::Tensor& pixels);

// Repeats the last image until there are `batch_size`. Returns `pixels` itself if there are
// already.
at::Tensor PadBatch(const at::Tensor& pixels, int64_t batch_size);

// Concatenates along the first axis. Returns a single batch itself.
at::Tensor ConcatenateBatches(std::span<const at::Tensor> batches);

// Copies a contiguous uint8 (H, W, 3) host tensor.
RgbImage ToImage(const at::Tensor& pixels);

}  // namespace slideaug
