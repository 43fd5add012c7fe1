#pragma once

#include <span>

#include "absl/status/status.h"
#include "core/api/requests.h"

namespace slideaug {

// Checks the ranges of the options and the headers of their images. Rejects an option that none of
// the request's `views` would use.
absl::Status ValidateTileOptions(const TileOptions& options, std::span<const View> views);

}  // namespace slideaug
