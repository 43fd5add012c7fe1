#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/ops/row_layer.h"
#include "core/runtime/tensors.h"

namespace slideaug {

// Computes, on the host and in float32, the terms of a PairedNetwork that depend only on the view
// code. Thread-safe.
class PairedConditioner {
 public:
  // Refers to the terms of one code. The vectors have the model's rank, except for `offset`.
  struct Terms {
    const float* shift;
    const float* offset;
    const float* gain;  // Includes the 1 of the residual connection.
    const float* deviation;
    float mean_scale, noise_scale;  // At a strength of 1.
  };

  explicit PairedConditioner(const TensorMap& weights);

  int64_t code_width() const { return code_width_; }

  // The floats that ComputeTerms needs for `code_count` codes.
  int64_t GetBufferSize(int64_t code_count) const;
  void ComputeTerms(std::span<const float> codes, float* buffer) const;
  // `buffer` has been filled for `code_count` codes.
  Terms GetTerms(const float* buffer, int64_t code_count, int64_t code_index) const;

 private:
  int64_t rank_;
  int64_t code_width_;
  at::Tensor style_embeddings_;
  RowLayer code_layer_;       // To the shift, the embedding and the two scales.
  RowLayer embedding_layer_;  // To the offset, the gain and the deviation.
};

}  // namespace slideaug
