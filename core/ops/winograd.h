#pragma once

#include <memory>

#include "core/ops/layers.h"

// The float32 CPU backend for 3 x 3 convolutions: Winograd's algorithm (Lavin and Gray, 2016).

namespace slideaug {

// A block of 6 x 6 outputs needs 64 multiplications per channel pair instead of 324. With
// `upsample` it needs 49, because duplicated pixels make one row and one column of the transformed
// input zero.
std::unique_ptr<FeatureMapConv> MakeWinogradFeatureMapConv(const ConvWeights& weights,
                                                           bool upsample);

// Uses blocks of 4 x 4 outputs, because the feature maps of a patch encoder are small.
std::unique_ptr<NhwcConv> MakeWinogradNhwcConv(const ConvWeights& weights, bool accumulate);

}  // namespace slideaug
