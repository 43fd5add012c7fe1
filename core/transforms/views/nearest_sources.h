#pragma once

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "core/transforms/views/geometry.h"

// The nearest source pixel of each output pixel of the warps in warp.h. warp.cc defines these
// functions, so that they share its coordinates. A pixel's index is y * width + x.

namespace slideaug {

// Receives the sources of consecutive output pixels. Each output pixel is visited once.
using NearestSourceVisitor =
    absl::FunctionRef<void(int32_t first_output_index, std::span<const int32_t> source_indices)>;

void VisitAffineSources(ImageSize size, const AffineMap& map, NearestSourceVisitor visit_run);

void VisitElasticSources(ImageSize size, uint64_t seed, NearestSourceVisitor visit_run);

}  // namespace slideaug
