#pragma once

#include <functional>

#include "core/models/encoders/source.h"
#include "core/models/encoders/state_dict.h"
#include "core/ops/placement.h"

namespace slideaug {

// Maps normalised pixels, contiguous (N, H, W, 3) with the device and dtype of the placement, to
// (N, D) features. Thread-safe. It propagates LibTorch's exceptions, as do the factories below.
using EncoderNetwork = std::function<at::Tensor(const at::Tensor&)>;

// The int8 layer groups of a transformer block, in order: the MLP's output layer, the
// query-key-value projection, the MLP's input layer and the attention output projection.
inline constexpr int kTransformerInt8GroupCount = 4;

// The weights determine the depth and the widths.
EncoderNetwork MakeResNet(StateDict& weights, Placement placement);
EncoderNetwork MakeRegNet(StateDict& weights, Placement placement);
absl::StatusOr<EncoderNetwork> MakeVisionTransformer(StateDict& weights,
                                                     const EncoderSource& source,
                                                     Placement placement);

// Loads a .pt2 file whose input is float32 (N, 3, H, W). A program from torch.export.save runs on
// any `device`. An AOTInductor package must have been compiled for the type of `device`.
absl::StatusOr<EncoderNetwork> LoadProgram(const EncoderSource& source, c10::Device device);

}  // namespace slideaug
