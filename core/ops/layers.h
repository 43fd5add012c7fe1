#pragma once

// The layers that dominate the run time of the models. Each selects its backend: oneDNN with
// prepacked weights on a CPU, cuBLAS or cuDNN through LibTorch on a GPU. All are thread-safe.

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "core/ops/placement.h"
#include "core/runtime/device_executor.h"

namespace slideaug {

// How a dense layer combines input * weight^T with its `addend` argument.
enum class Epilogue : uint8_t {
  kBias,        // Adds a bias vector.
  kBiasGelu,    // Adds a bias vector, then applies the tanh approximation of GELU.
  kAccumulate,  // Adds a matrix, which the layer may overwrite.
};

class Dense {
 public:
  virtual ~Dense() = default;

  // Both arguments must be contiguous and have the dtype of the layer.
  virtual at::Tensor operator()(const at::Tensor& input, const at::Tensor& addend) const = 0;
};

// `weight` is a float32 (output_width, input_width) CPU tensor.
std::unique_ptr<Dense> MakeDense(const at::Tensor& weight, Epilogue epilogue, Placement placement);

// Creates a differentiable layer that aliases `weight`, and so observes updates to it. The layer
// also accepts one bias vector per row.
std::unique_ptr<Dense> MakeTrainableDense(const at::Tensor& weight, Epilogue epilogue);

struct ConvWeights {
  at::Tensor weight;  // Float32 (output channels, input channels, k, k) on the CPU.
  at::Tensor bias;
  bool relu = true;
};

struct ConvOptions {
  int64_t stride = 1;
  int64_t group_count = 1;
  bool accumulate = false;  // Adds the initial value of the `output` argument before the ReLU.

  // `input` is (N, H, W, C). A kernel of odd size implies zero padding.
  std::vector<int64_t> ComputeOutputShape(const at::Tensor& input,
                                          at::IntArrayRef weight_shape) const;
};

// A convolution on contiguous (N, H, W, C) tensors that have no border.
class NhwcConv {
 public:
  virtual ~NhwcConv() = default;

  // `output` has the shape of the result and may be overwritten with it. It may be undefined unless
  // the layer accumulates.
  virtual at::Tensor operator()(const at::Tensor& input, at::Tensor output) const = 0;

 protected:
  // Allocates a tensor if `output` is undefined. Otherwise validates its shape and returns it.
  static at::Tensor PrepareOutput(at::Tensor output, at::IntArrayRef shape, at::ScalarType dtype);
};

std::unique_ptr<NhwcConv> MakeNhwcConv(const ConvWeights& weights, ConvOptions options,
                                       Placement placement);

// A convolution on feature maps (see feature_maps.h).
class FeatureMapConv {
 public:
  virtual ~FeatureMapConv() = default;

  // The border of `maps` must be filled. The border of the result is unspecified.
  virtual at::Tensor operator()(const at::Tensor& maps, DeviceExecutor& executor) const = 0;
};

// Creates a 3 x 3 convolution. If `upsample` is true, it follows nearest-neighbour upsampling by a
// factor of two.
std::unique_ptr<FeatureMapConv> MakeFeatureMapConv(const ConvWeights& weights, bool upsample,
                                                   Placement placement);

// `placement` has half precision, which is faster than float32 Winograd convolution only on a
// device with a matrix unit.
bool IsConvFasterThanFp32(Placement placement);

}  // namespace slideaug
