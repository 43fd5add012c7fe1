#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "core/api/view.h"
#include "core/base/rgb_image.h"

// Applies the geometric steps of a view to segmentation masks, with nearest-neighbour sampling.

namespace slideaug {

// A dense array of shape (tile_count, plane_count, height, width).
struct MaskLayout {
  int64_t tile_count = 0;
  int64_t plane_count = 0;
  ImageSize size;
  size_t element_size = 0;  // In bytes. Elements are only copied, so their type does not matter.
};

// The planes of tile i get the draws of DrawViewParameters(view, random_key, i). `source` and
// `destination` do not overlap.
absl::Status TransformMasks(const View& view, uint64_t random_key, const MaskLayout& layout,
                            std::span<const std::byte> source, std::span<std::byte> destination);

}  // namespace slideaug
