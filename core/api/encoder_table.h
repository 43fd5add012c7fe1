#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/api/encoder_names.h"

// The patch encoders that Trident, STAMP and CLAM name, with what their checkpoints do not record.

namespace slideaug {

// Per RGB channel, for values in [0, 1].
struct InputNormalization {
  std::array<float, 3> mean;
  std::array<float, 3> stddev;
};

inline constexpr InputNormalization kImageNetNormalization = {{0.485F, 0.456F, 0.406F},
                                                              {0.229F, 0.224F, 0.225F}};

// Every resize is Pillow's, with antialiasing.
struct EncoderPreprocessing {
  enum class Filter : uint8_t { kBilinear, kBicubic };

  Filter filter = Filter::kBilinear;
  // The short side is resized to this length, and the central square of `input_size` is cropped. If
  // it is 0, the whole tile is resized to that square.
  int resize_size = 0;
  int input_size = 224;
  InputNormalization normalization = kImageNetNormalization;
};

enum class EncoderFormat : uint8_t {
  kStateDict,     // The weights and the table determine the network.
  kTransformers,  // The network also needs the config.json of the `transformers` package.
  kProgram,       // The architecture is not built in, so it must be exported as a .pt2 program.
};

// How a network's activations become one feature vector.
enum class EncoderOutput : uint8_t {
  kClassToken,
  kPatchMean,
  kClassTokenAndPatchMean,  // Concatenated in this order.
  kResNetStage3Mean,        // The spatial mean after `layer3`.
  kConchPooling,            // The attentional pooler of CONCH, without the contrastive projection.
  kConch15Pooling,          // The attentional pooler of CONCH v1.5.
  kClipProjection,          // The class token after `visual_projection`.
  kKeepProjection,          // The class token after `visual_head`, with unit length.
};

struct EncoderEntry {
  std::string_view name;  // Bags record it, so it must not change.
  // Each is empty if that tool does not have this encoder.
  std::string_view trident_name, stamp_name, clam_name;
  std::string_view alias;

  std::string_view repository;         // On Hugging Face. Empty if the weights are elsewhere.
  std::string_view weights_file_name;  // Empty for one of kWeightFileNames.
  // Whether `repository` and its weights, on their own, mean another encoder.
  bool is_variant = false;

  EncoderFormat format = EncoderFormat::kStateDict;
  int head_count = 0;  // Of a transformer in kStateDict format.
  EncoderOutput output = EncoderOutput::kClassToken;
  int feature_width = 0;  // 0 if it is not validated.

  // If absent, timm's config.json gives it, including `crop_pct`.
  std::optional<EncoderPreprocessing> preprocessing;
  std::optional<TileGeometry> geometry;  // The one that Trident prescribes.
};

// The usual names of a model's weights, in order of preference.
inline constexpr std::array<std::string_view, 2> kWeightFileNames = {"model.safetensors",
                                                                     "pytorch_model.bin"};

std::span<const EncoderEntry> GetEncoderTable();

// Returns the names that the weights of `entry`, which may be null, can have in a directory.
std::vector<std::string_view> GetWeightFileNames(const EncoderEntry* entry);

}  // namespace slideaug
