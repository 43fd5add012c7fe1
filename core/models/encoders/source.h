#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/api/encoder_table.h"
#include "core/base/files.h"
#include "core/models/encoders/config.h"

namespace slideaug {

// How a tile becomes a network's input: a resize, a central crop and a normalisation.
struct InputSpec {
  // The library whose rounding the resize and the crop reproduce.
  enum class Reference : uint8_t { kLibTorch, kTorchvision, kTransformers };

  int input_size = 224;
  int resize_size = 0;  // If 0, the whole tile is resized to the input size.
  // Whether only the short side, rather than both sides, is resized to `resize_size`.
  bool keeps_aspect_ratio = true;
  bool bicubic = true;
  Reference reference = Reference::kLibTorch;
  // Per RGB channel, for values in [0, 1]. Both are empty if they are unspecified.
  std::vector<float> mean;
  std::vector<float> stddev;

  void SetNormalization(const InputNormalization& normalization) {
    mean.assign_range(normalization.mean);
    stddev.assign_range(normalization.stddev);
  }
};

// What the weights of a vision transformer do not determine.
struct TransformerSpec {
  enum class Activation : uint8_t { kGelu, kQuickGelu };

  int head_count = 0;  // If 0, it is derived from the width.
  double layer_norm_epsilon = 1e-6;
  Activation activation = Activation::kGelu;  // Of an MLP that is not gated.
  bool antialiases_positions = true;          // When position embeddings are interpolated.
};

// The local weight file of an encoder, and its settings from the encoder table, its configuration
// files and the user.
struct EncoderSource {
  std::string name;                     // The canonical name.
  const EncoderEntry* entry = nullptr;  // Null if the table does not have the encoder.
  std::string notice;                   // See ParsedEncoderName.
  Path weights_path;
  bool is_transformers_model = false;
  std::string architecture;  // From timm's config.json. Empty if that was not read.
  bool has_gigapath_architecture = false;
  InputSpec input;
  TransformerSpec transformer;
  std::optional<EncoderOutput> output;  // If absent, the weights determine it.

  bool IsProgram() const { return GetExtension(weights_path) == ".pt2"; }

  // Downloads the model if necessary.
  static absl::StatusOr<EncoderSource> Resolve(const EncoderConfig& config);
};

}  // namespace slideaug
