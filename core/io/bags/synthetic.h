#pragma once

#include <cstdint>

#include "core/io/bags/bag.h"

namespace slideaug {

// Generates the float32 features of one slide of a synthetic cohort, for the demo and benchmarks.
// Like real features, they are non-negative, approximately low-rank, and clustered by tissue type
// in slide-specific proportions.
Array GenerateSyntheticFeatures(int64_t row_count, int64_t width, uint64_t slide_index);

// Wraps those features in a bag whose encoder is "synthetic".
Bag GenerateSyntheticBag(int64_t row_count, int64_t width, uint64_t slide_index);

}  // namespace slideaug
