#pragma once

#include <span>

#include "core/base/files.h"
#include "core/runtime/aten.h"

namespace slideaug {

// The rows of one bag that training uses.
struct SampledBag {
  Path path;
  at::Tensor tile_indices;  // Int64 (T): the bag's row for each sampled tile.
  at::Tensor features;      // Finite float32 (T, view count, D); view 0 is the original.
};

// Fails, and names the file, if one row or one bag is so far from the others that it would dominate
// the mean and scale by which the denoiser standardises all rows. `bags` must not be empty.
absl::Status ValidateNoOutliers(std::span<const SampledBag> bags);

}  // namespace slideaug
