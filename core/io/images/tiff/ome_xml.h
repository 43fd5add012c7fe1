#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/rgb_image.h"
#include "core/io/images/resolution.h"

namespace slideaug {

struct OmeChannel {
  std::string name;
  // 0, 1 or 2 if the channel is the red, green or blue plane of a colour image.
  std::optional<int> rgb_index;
  // The top-level directory of the first focal plane and time point. Unset if it is in another
  // file, and after the third channel.
  std::optional<int64_t> directory_index;
};

// An Image element, also called a series.
struct OmeImage {
  std::string name;
  ImageSize size;
  int sample_count = 1;      // SizeC, which is 3 for one RGB channel.
  int significant_bits = 0;  // 0 if unspecified.
  std::optional<Resolution> resolution;
  std::vector<OmeChannel> channels;  // Not empty.
};

// Returns the images that start in the TIFF whose ImageDescription is `description`. The result is
// empty unless `description` is OME-XML.
std::vector<OmeImage> ParseOmeXml(std::string_view description);

}  // namespace slideaug
