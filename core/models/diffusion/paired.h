#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string_view>

#include "core/models/diffusion/denoiser_architecture.h"
#include "core/ops/layers.h"
#include "core/runtime/tensors.h"

namespace slideaug {

// The paired denoiser: a Gaussian distribution of the residual between a tile's features and the
// features of one of its views, given the former and the view's parameters. Training and serving
// share this implementation. docs/methods.md gives the equations, and docs/formats.md the tensors.
class PairedNetwork {
 public:
  static constexpr std::string_view kArchitecture = "paired-gaussian";
  static constexpr std::string_view kTensorPrefix = "paired.";
  // The rank R of a model is the smaller of this and its width D.
  static constexpr int64_t kMaxRank = 256;
  static constexpr int64_t kEmbeddingWidth = 32;
  static constexpr int64_t kHiddenWidth = 256;
  // The row gain, the tail deviation, and a factor of the axis deviations.
  static constexpr int64_t kScalarCount = 3;

  // The int8 layer groups.
  static constexpr int kUnquantizedGroup = -1;
  static constexpr int kOutputGroup = 0;
  static constexpr int kInputGroup = 1;
  static constexpr int kHiddenGroup = 2;
  static constexpr int kInt8GroupCount = 3;

  struct Dimensions {
    int64_t width = 0;
    int64_t code_width = 0;  // See ViewEncoder.
    int64_t style_count = 1;
  };

  // In units of a view's root-mean-square residual, the residual of standardised rows z is
  //
  //   (coordinates + axis_deviations * noise) output^T + row_gain * z + tail_deviation * noise,
  //
  // where `output` is a (D, R) tensor of the model, and each noise has a variance of 1.
  struct Prediction {
    at::Tensor coordinates, axis_deviations;  // (N, R)
    at::Tensor row_gain, tail_deviation;      // (N, 1)
  };

  using DenseFactory =
      std::function<std::unique_ptr<Dense>(const at::Tensor& weight, Epilogue, int group_index)>;

  // Returns the trainable tensors, with values that predict a residual of zero.
  static TensorMap InitializeWeights(Dimensions dimensions, const at::Generator& generator);

  // For the fused passes: one (R + kScalarCount, kHiddenWidth) weight that projects the hidden
  // layer and computes the scalars, and the constants that complete those scalars.
  static at::Tensor ConcatenateHiddenReaders(const TensorMap& weights);
  static std::array<float, kScalarCount> GetScalarBiases(const TensorMap& weights);

  // `make_dense` receives the matrices of the layers. Other tensors are converted to `placement`.
  PairedNetwork(const TensorMap& weights, const DenseFactory& make_dense, Placement placement);

  // Both arguments are float32. The results have the dtype of the placement.
  Prediction PredictResidual(const at::Tensor& standardized_rows,
                             const at::Tensor& view_codes) const;

 private:
  struct Linear {
    std::unique_ptr<Dense> dense;
    at::Tensor bias;

    at::Tensor operator()(const at::Tensor& input) const { return (*dense)(input, bias); }
  };

  at::ScalarType dtype_;
  at::Tensor style_embeddings_;
  Linear shift_layer_, offset_layer_, gain_layer_, deviation_layer_, scalar_layer_;
  std::unique_ptr<Dense> embedding_layer_, input_layer_, expand_layer_, project_layer_;
};

DenoiserArchitecture GetPairedArchitecture();

}  // namespace slideaug
