#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/tile_input.h"

namespace slideaug {

// The slides or tile directories of which the user already has bags.
struct ExistingBags {
  std::vector<TileInput> inputs;  // A slide takes its tile positions from its bag.
  std::vector<Path> bag_paths;    // For each input.
  std::string encoder_name;       // Empty if no bag records it.
  int64_t width = 0;
};

// Pairs `inputs` with the bags under `bags_root` by name, as a label table is, and lists the inputs
// without a bag on standard error. Omits empty bags. `coords_path` is the value of --coords, which
// replaces the coordinates of the bags unless it is empty.
absl::StatusOr<ExistingBags> MatchExistingBags(std::span<const TileInput> inputs,
                                               const Path& bags_root,
                                               std::span<const Path> bag_paths,
                                               const Path& coords_path);

}  // namespace slideaug
