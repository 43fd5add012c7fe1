#pragma once

#include "absl/status/statusor.h"
#include "core/base/rgb_image.h"

namespace slideaug {

// Sizes of the short side, in pixels.
inline constexpr int kStyleSize = 256;
inline constexpr int kMinContentSize = 32;
inline constexpr int kMaxContentSize = 2048;
// Bounds the memory of one executor: VGG in fp32 needs 512 bytes per pixel.
inline constexpr int64_t kMaxWorkingPixelCount = int64_t{kMaxContentSize} * kMaxContentSize;

// Scales `size` to `short_side` and keeps its aspect ratio, rounding down like torchvision's
// Resize. Fails if the result exceeds kMaxWorkingPixelCount.
absl::StatusOr<ImageSize> ScaleToShortSide(ImageSize size, int short_side);

struct TileSizes {
  // A measure of the memory and the work that one tile needs.
  int64_t GetMaxPixelCount() const;

  ImageSize input_size;
  ImageSize working_size;  // The resolution at which the network runs.
  ImageSize output_size;
  // A student imitates its teacher at `working_size` times this factor.
  double upscale_factor = 1;

  bool operator==(const TileSizes&) const = default;
};

}  // namespace slideaug
