#pragma once

#include <span>
#include <vector>

#include "core/io/bags/bag_identity.h"
#include "core/training/training_options.h"

namespace slideaug {

struct IdentifiedBag {
  Path path;
  BagIdentity identity;
  FileVersion version;  // Of the file that `identity` was computed from.
  int64_t view_count = 0;
  int64_t element_bytes = 0;
};

// Returns the bags in order, with one file for each set of copies in any format and precision: the
// one with the most views and then the widest element type. A copy in the validation set would make
// early stopping use training rows. Reports the other files through `options.on_note`.
absl::StatusOr<std::vector<IdentifiedBag>> SelectDistinctBags(std::span<const Path> bag_paths,
                                                              const TrainingOptions& options);

}  // namespace slideaug
