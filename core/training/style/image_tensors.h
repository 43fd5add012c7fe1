#pragma once

#include <span>
#include <vector>

#include "core/base/files.h"
#include "core/ops/images.h"
#include "core/training/training_run.h"

// Conversions between images and the tensors that style training computes on.

namespace slideaug {

// Copies images of equal size to the device of `executor`, as uint8 (N, H, W, 3).
at::Tensor UploadImages(std::span<const RgbImage> images, const DeviceExecutor& executor);

// Converts uint8 (N, H, W, 3) to float32 (N, 3, H, W) in [0, 1].
at::Tensor ToUnitRange(const at::Tensor& pixels);

// Each element of `image_rows` is (N, 3, H, W) in [0, 1] and becomes one row of the contact sheet.
// Throws on failure, like the LibTorch calls of the validation functions that use it.
void WriteContactSheet(const std::vector<at::Tensor>& image_rows, const Path& path,
                       TrainingRun& run);

}  // namespace slideaug
