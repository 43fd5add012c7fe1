#include "core/ops/images.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

namespace slideaug {

at::Tensor UploadImages(std::span<const RgbImage* const> images, const DeviceExecutor& executor) {
  const ImageSize size = images[0]->size;
  const at::Tensor staging_tensor =
      executor.AllocateStagingTensor({std::ssize(images), size.height, size.width, 3}, at::kByte);
  auto* destination = static_cast<char*>(staging_tensor.data_ptr());
  for (const RgbImage* image : images)
    destination = std::ranges::copy(image->bytes, destination).out;
  return executor.CopyToDevice(staging_tensor);
}

at::Tensor ViewImageAsTensor(const RgbImage& image) {
  // LibTorch has no read-only tensor type.
  return at::from_blob(const_cast<char*>(image.bytes.data()),
                       {1, image.size.height, image.size.width, 3}, at::kByte);
}

ImageSize GetImageSize(const at::Tensor& pixels) {
  return {static_cast<int>(pixels.size(2)), static_cast<int>(pixels.size(1))};
}

at::Tensor PadBatch(const at::Tensor& pixels, int64_t batch_size) {
  const int64_t count = pixels.size(0);
  if (count == batch_size) return pixels;
  return at::cat({pixels, pixels.narrow(0, count - 1, 1).expand({batch_size - count, -1, -1, -1})})
      .contiguous();
}

at::Tensor ConcatenateBatches(std::span<const at::Tensor> batches) {
  return batches.size() == 1 ? batches[0] : at::cat(at::TensorList(batches.data(), batches.size()));
}

RgbImage ToImage(const at::Tensor& pixels) {
  return {{static_cast<int>(pixels.size(1)), static_cast<int>(pixels.size(0))},
          {static_cast<const char*>(pixels.data_ptr()), pixels.nbytes()}};
}

}  // namespace slideaug
