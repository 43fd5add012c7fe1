#pragma once

#include <string_view>

#include "core/base/rgb_image.h"

namespace slideaug {

// These return the size in the file's header, or {0, 0} for another format. OpenCV reports the size
// only after decoding, which is too late to reject an oversized image.
ImageSize ParseJpegSize(std::string_view bytes);
ImageSize ParsePngSize(std::string_view bytes);

}  // namespace slideaug
