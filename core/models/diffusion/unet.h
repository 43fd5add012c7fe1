#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/models/diffusion/sampling_function.h"
#include "core/ops/placement.h"
#include "core/runtime/tensors.h"

namespace slideaug {

// The denoiser of the AugDiff paper: a UNet over a sequence of length one. At that length a
// convolution reduces to its centre tap and attention to its value path, so only those weights are
// stored. Thread-safe.
class UNet {
 public:
  static constexpr std::string_view kArchitecture = "unet";

  // `view_count` is 0 for an unconditional model.
  static TensorMap InitializeWeights(int64_t width, int64_t view_count,
                                     const at::Generator& generator);
  static absl::Status ValidateWeights(const TensorMap& weights, int64_t width, int64_t view_count);

  // Without a `placement`, the network aliases `weights` and is differentiable.
  UNet(const TensorMap& weights, std::optional<Placement> placement);

  // Returns the conditioning input of the blocks. Both arguments are int64 (N), or (1) for all
  // rows.
  at::Tensor ComputeEmbedding(const at::Tensor& timesteps, const at::Tensor& view_indices) const;

  // Predicts the noise in `input`: noisy standardised rows, rescaled to unit variance.
  at::Tensor operator()(at::Tensor input, const at::Tensor& embedding) const;

 private:
  using WeightProvider = std::function<at::Tensor(const std::string& name, at::IntArrayRef shape)>;
  using Layer = std::function<at::Tensor(const at::Tensor&)>;
  using Block = std::function<at::Tensor(const at::Tensor& input, const at::Tensor& embedding)>;
  class Builder;

  struct UpBlock {
    Block block;
    bool has_skip_connection;
  };

  UNet(int64_t width, int64_t view_count, const WeightProvider& get_weight,
       std::optional<Placement> placement);

  Layer time_input_layer_, time_output_layer_, output_layer_;
  at::Tensor frequencies_, view_embeddings_;
  std::vector<Block> down_blocks_, middle_blocks_;
  std::vector<UpBlock> up_blocks_;
};

// Standard DDIM with eta = 0, as in the paper.
absl::StatusOr<SamplingFunctionFactory> LoadUNetSampler(const ModelFile& file, Placement placement);

}  // namespace slideaug
