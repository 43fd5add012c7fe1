#pragma once

#include <ostream>
#include <span>

#include "cli/commands.h"
#include "cli/tile_input.h"

namespace slideaug {

// Writes the bag of each of `inputs`, which must not be empty, unless it is up to date. If
// `args.remote.sample_count` is positive, only that many random tiles of an input are read. Prints
// the results on `log`, and progress and warnings on standard error.
absl::Status ExtractBags(ExtractArgs args, std::span<const TileInput> inputs, std::ostream& log);

}  // namespace slideaug
