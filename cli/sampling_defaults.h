#pragma once

#include <cstdint>

// The defaults of the commands that sample tiles, which their help texts show too. docs/evidence.md
// has the measurements from which they were selected.

namespace slideaug {

inline constexpr int64_t kDefaultSampledTileCount = 4000;  // Of all slides together.
inline constexpr const char* kDefaultSampleViews = "4xcomposed";
inline constexpr double kDefaultMaxFeatureError = 0.8;

}  // namespace slideaug
