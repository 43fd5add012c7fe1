#include "core/models/style/geometry.h"

#include <algorithm>

#include "core/base/status.h"

namespace slideaug {

absl::StatusOr<ImageSize> ScaleToShortSide(ImageSize size, int short_side) {
  const auto [input_short_side, input_long_side] = std::minmax(size.width, size.height);
  const int64_t long_side = int64_t{short_side} * input_long_side / input_short_side;
  if (long_side > kMaxWorkingPixelCount / short_side) {
    return MakeInvalidArgumentError("a ", size.width, " x ", size.height,
                                    " image scaled to a short side of ", short_side,
                                    " exceeds the limit of ", kMaxWorkingPixelCount,
                                    " working pixels; crop the image or request a smaller size");
  }
  if (size.width < size.height) return ImageSize{short_side, static_cast<int>(long_side)};
  return ImageSize{static_cast<int>(long_side), short_side};
}

int64_t TileSizes::GetMaxPixelCount() const {
  return std::max({input_size.pixels(), working_size.pixels(), output_size.pixels()});
}

}  // namespace slideaug
