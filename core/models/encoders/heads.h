#pragma once

#include "core/models/encoders/networks.h"

namespace slideaug {

// Maps the output of a transformer to float32 (N, D) features. Thread-safe.
using EncoderHead = std::function<at::Tensor(const at::Tensor&)>;

// Returns whether the head for `output` takes all tokens, (N, T, C), rather than the class token.
bool IsAttentionalPooling(EncoderOutput output);

// Returns the identity unless `output` has weights of its own. These lie outside the transformer's
// prefix, beside those of other heads and of text encoders.
absl::StatusOr<EncoderHead> LoadEncoderHead(StateDict weights, EncoderOutput output,
                                            c10::Device device);

}  // namespace slideaug
