#pragma once

#include <memory>
#include <vector>

#include "core/models/histaug/weights.h"
#include "core/ops/layers.h"

namespace slideaug::histaug {

// The network as LibTorch operations, for any device. Thread-safe.
class Network {
 public:
  Network(const Weights& weights, Placement placement);

  // `standardized_rows` is float32 (N, D), and is overwritten with the residuals; see
  // SamplingFunction. `codes` is float32 on the same device. It has one row, which all rows share,
  // or N; see TransformSampler.
  void ComputeResiduals(const at::Tensor& standardized_rows, const at::Tensor& codes,
                        float strength) const;

 private:
  class Linear {
   public:
    Linear() = default;
    Linear(const LinearWeights& weights, Placement placement);

    at::Tensor operator()(const at::Tensor& input) const { return (*dense_)(input, bias_); }

   private:
    std::unique_ptr<Dense> dense_;
    at::Tensor bias_;
  };

  struct Embedding {
    at::Tensor table;
    LinearWeights expand;
    Linear project;
  };

  struct Block {
    Linear query, key, value, attention_output, expand, project;
    at::Tensor query_gain, query_shift;
  };

  // Returns the normalised (codes * transformations, token width) tokens.
  at::Tensor EmbedCodes(const at::Tensor& codes) const;
  at::Tensor AttendToTransforms(const Block& block, const at::Tensor& normalized_tokens,
                                const at::Tensor& transform_tokens) const;

  at::ScalarType dtype_;
  int64_t token_width_, head_count_;
  at::Tensor input_scale_, input_shift_, positions_;
  std::vector<Embedding> embeddings_;
  std::vector<Block> blocks_;
  Linear head_;
};

}  // namespace slideaug::histaug
