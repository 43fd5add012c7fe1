#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "core/io/weights/zip.h"

namespace slideaug {

// Maps float32 (N, 3, H, W) images to the first output of a program. Thread-safe.
using ImageProgram = std::function<at::Tensor(const at::Tensor& images)>;

// Whether `archive` was written by torch.export.save.
bool IsExportedProgram(const ZipReader& archive);

// Loads the program on `device`, whichever device it was exported on. May throw.
absl::StatusOr<ImageProgram> LoadExportedProgram(const ZipReader& archive, c10::Device device);

}  // namespace slideaug
