#pragma once

#include <ATen/core/Generator.h>

#include <functional>
#include <memory>
#include <vector>

#include "core/ops/layers.h"
#include "core/runtime/tensors.h"

namespace slideaug {

// The residual MLP that corrects the Gaussian model. Its input is the whitened coordinates of noisy
// rows along the leading axes. Training and sampling share this implementation.
class Correction {
 public:
  using DenseFactory = std::function<std::unique_ptr<Dense>(const at::Tensor& weight, Epilogue)>;

  // The values that depend on the noise level and the view, either shared by all rows or per row.
  struct Conditioning {
    at::Tensor input_gain;   // The caller multiplies the network's input by this gain.
    at::Tensor output_gain;  // The caller multiplies the network's output by this gain.
    std::vector<at::Tensor> biases;
  };

  // The initial weights give zero output, so training starts from the linear denoiser.
  static TensorMap InitializeWeights(int64_t axis_count, int64_t hidden_width, int block_count,
                                     int64_t view_count, const at::Generator& generator);

  static absl::Status ValidateWeights(const TensorMap& weights, int64_t view_count);

  // Returns the number of leading axes that the network reads and corrects.
  static int64_t GetAxisCount(const TensorMap& weights) { return weights.at("input").size(1); }

  Correction(const TensorMap& weights, const DenseFactory& make_dense);

  // Both arguments are scalars or (N). `view_indices` is int64; an unconditional model ignores it.
  Conditioning ComputeConditioning(const at::Tensor& sigma, const at::Tensor& view_indices) const;

  at::Tensor operator()(const at::Tensor& input, const std::vector<at::Tensor>& biases) const;

 private:
  struct Block {
    std::unique_ptr<Dense> expand;
    std::unique_ptr<Dense> project;
  };

  at::Tensor time_coefficients_;
  at::Tensor view_coefficients_;  // Undefined for an unconditional model.
  std::vector<int64_t> conditioning_split_sizes_;
  std::unique_ptr<Dense> input_layer_;
  std::vector<Block> blocks_;
  std::unique_ptr<Dense> output_layer_;
};

}  // namespace slideaug
