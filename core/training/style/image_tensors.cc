#include "core/training/style/image_tensors.h"

#include <algorithm>

#include "core/io/images/codec.h"
#include "core/io/images/transforms.h"
#include "core/runtime/aten.h"

namespace slideaug {

at::Tensor UploadImages(std::span<const RgbImage> images, const DeviceExecutor& executor) {
  std::vector<const RgbImage*> pointers(images.size());
  std::ranges::transform(images, pointers.begin(), [](const RgbImage& image) { return &image; });
  return UploadImages(pointers, executor);
}

at::Tensor ToUnitRange(const at::Tensor& pixels) {
  return pixels.permute({0, 3, 1, 2}).to(at::kFloat) / 255;
}

void WriteContactSheet(const std::vector<at::Tensor>& image_rows, const Path& path,
                       TrainingRun& run) {
  const at::Tensor pixels = (at::cat(image_rows).clamp(0, 1) * 255)
                                .round()
                                .to(at::kByte)
                                .permute({0, 2, 3, 1})
                                .contiguous()
                                .cpu();
  std::vector<RgbImage> images(pixels.size(0));
  std::ranges::transform(pixels.unbind(), images.begin(), ToImage);
  const auto column_count = static_cast<int>(image_rows[0].size(0));
  const absl::Status status = run.WriteAuxiliaryFile(path, [&](const Path& temporary_path) {
    return WriteImage(CreateImageGrid(images, column_count), temporary_path);
  });
  TORCH_CHECK(status.ok(), status.message());
}

}  // namespace slideaug
