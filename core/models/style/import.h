#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "core/base/files.h"
#include "core/io/weights/model_file.h"
#include "core/ops/conv_net.h"

namespace slideaug {

// Reads a VGG-style AdaIN encoder and decoder from PyTorch state dicts. Layers are keyed by their
// index in a Sequential ("2.weight") or by block and layer number ("conv21.weight",
// "conv2_1.weight"). An encoder that is deeper than the decoder is truncated to the decoder's
// depth.
absl::StatusOr<ModelFile> ImportAdaIn(const Path& encoder_path, const Path& decoder_path);

// Reads only the encoder, up to relu<depth>_1 or, if it is shallower, its last relu<n>_1 layer.
absl::StatusOr<std::vector<ConvLayer>> ImportEncoder(const Path& encoder_path, int depth);

}  // namespace slideaug
