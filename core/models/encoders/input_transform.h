#pragma once

#include <string>

#include "core/models/encoders/source.h"
#include "core/runtime/aten.h"

namespace slideaug {

// Resizes and crops contiguous uint8 (N, H, W, 3) pixels to the input size. The result is the same
// on every device. It is Pillow's exactly, or within two intensity levels for the LibTorch
// reference. Not idempotent if `input` crops.
at::Tensor TransformPixels(const at::Tensor& pixels, const InputSpec& input);

// Bags store this text as `encoder_input`, so it must not change.
std::string DescribeInputSpec(const InputSpec& input);

}  // namespace slideaug
