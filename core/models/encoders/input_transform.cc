#include "core/models/encoders/input_transform.h"

#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/ops/images.h"
#include "core/ops/resize.h"

namespace slideaug {
namespace {

// The ends of a longer image are cut off before the resize, which bounds the size of its result.
constexpr int kMaxAspectRatio = 8;

at::Tensor CropPixels(const at::Tensor& pixels, ImageSize size, InputSpec::Reference reference) {
  const auto crop_axis = [&](const at::Tensor& tensor, int axis, int64_t length) {
    const double offset = static_cast<double>(tensor.size(axis) - length) / 2;
    // torchvision rounds a half to even, and `transformers` rounds it down.
    const bool rounds_down = reference == InputSpec::Reference::kTransformers;
    return tensor.narrow(axis, std::lrint(rounds_down ? std::floor(offset) : offset), length);
  };
  return crop_axis(crop_axis(pixels, 1, size.height), 2, size.width).contiguous();
}

at::Tensor ResizeToSize(const at::Tensor& pixels, ImageSize size, const InputSpec& input) {
  if (GetImageSize(pixels) == size) return pixels;
  const bool follows_libtorch = input.reference == InputSpec::Reference::kLibTorch;
  if (!follows_libtorch || !pixels.is_cpu()) {
    return ResizePixels(
        pixels, size, input.bicubic ? ResizeFilter::kBicubic : ResizeFilter::kBilinear,
        follows_libtorch ? ResizeReference::kLibTorchCpu : ResizeReference::kPillow);
  }
  const at::Tensor nchw_pixels = pixels.permute({0, 3, 1, 2});
  const std::array<int64_t, 2> shape = {size.height, size.width};
  const at::Tensor resized_pixels =
      input.bicubic ? at::_upsample_bicubic2d_aa(nchw_pixels, shape, /*align_corners=*/false)
                    : at::_upsample_bilinear2d_aa(nchw_pixels, shape, /*align_corners=*/false);
  return resized_pixels.permute({0, 2, 3, 1}).contiguous();
}

}  // namespace

at::Tensor TransformPixels(const at::Tensor& pixels, const InputSpec& input) {
  const ImageSize input_size = {input.input_size, input.input_size};
  if (input.resize_size == 0) return ResizeToSize(pixels, input_size, input);
  ImageSize source_size = GetImageSize(pixels);
  ImageSize resized_size = {input.resize_size, input.resize_size};
  if (input.keeps_aspect_ratio) {
    const int short_side = std::min(source_size.width, source_size.height);
    source_size = {std::min(source_size.width, kMaxAspectRatio * short_side),
                   std::min(source_size.height, kMaxAspectRatio * short_side)};
    resized_size = {input.resize_size * source_size.width / short_side,
                    input.resize_size * source_size.height / short_side};
  }
  const at::Tensor source_pixels = CropPixels(pixels, source_size, input.reference);
  return CropPixels(ResizeToSize(source_pixels, resized_size, input), input_size, input.reference);
}

std::string DescribeInputSpec(const InputSpec& input) {
  return absl::StrCat(
      input.input_size, " px",
      input.resize_size > input.input_size ? absl::StrCat(" cropped from ", input.resize_size) : "",
      ", ", input.bicubic ? "bicubic" : "bilinear", ", mean ", absl::StrJoin(input.mean, ","),
      ", std ", absl::StrJoin(input.stddev, ","));
}

}  // namespace slideaug
