#pragma once

#include "core/base/rgb_image.h"

namespace slideaug {

struct EncoderInput {
  RgbImage image;
  // Whether the encoder's resize and crop were applied. The size does not tell, because a tile that
  // has the input size may still need them.
  bool is_transformed = false;
};

}  // namespace slideaug
