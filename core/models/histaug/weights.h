#pragma once

#include <string_view>
#include <vector>

#include "core/models/histaug/transforms.h"
#include "core/runtime/tensors.h"

namespace slideaug::histaug {

inline constexpr std::string_view kArchitecture = "histaug";
// A model file has the authors' tensor names after this prefix.
inline constexpr std::string_view kTensorPrefix = "histaug.";

inline constexpr float kNormEpsilon = 1e-5F;

struct LinearWeights {
  at::Tensor weight, bias;
};

// A HistAug network (Boutaj et al. 2025) as float32 on the CPU. A row is split into tokens. In each
// block they attend to one token for each transformation and pass through an MLP. A linear head
// maps the concatenated tokens to the augmented row.
//
// The weights are rearranged into an equivalent network in which every layer normalisation is a
// division by the root mean square: each affine part is folded into the next layer, and the layers
// that feed a normalisation have centred outputs. Only the input tokens need centring at run time.
struct Weights {
  // Maps a transformation's value to its token.
  struct Embedding {
    at::Tensor table;               // (values, token_width), if the value is discrete.
    LinearWeights expand, project;  // Otherwise, with a SiLU between them.
  };

  struct Block {
    LinearWeights query, key, value, attention_output, expand, project;
    // (head width). A normalised query times the gain, plus the shift, is multiplied by the
    // normalised keys to give the attention logits.
    at::Tensor query_gain, query_shift;
  };

  // Validates every shape, and fails if the file has a tensor that this architecture lacks.
  static absl::StatusOr<Weights> FromFile(const ModelFile& file);

  int64_t token_count = 0, token_width = 0, head_count = 0;
  // (D). The tokens are standardized_row * input_scale + input_shift.
  at::Tensor input_scale, input_shift;
  std::vector<Embedding> embeddings;  // In the order of TransformSampler::settings.
  at::Tensor positions;               // (transformations, token_width), added to their tokens.
  std::vector<Block> blocks;
  LinearWeights head;  // Its output is standardised.
};

// Returns the model's `mean` and `scale`: the moments of the head's output for white tokens. They
// only approximate those of the training features, which a checkpoint does not record. `tensors`
// has the authors' names.
absl::StatusOr<TensorMap> EstimateStandardization(const TensorMap& tensors);

}  // namespace slideaug::histaug
