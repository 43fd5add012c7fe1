#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/ops/layers.h"

namespace slideaug {

// kPool is 2 x 2 max pooling in ceil mode, and is valid only after a ReLU. kUpsample is
// nearest-neighbour upsampling by a factor of two. The values are hashed into style encoder
// digests.
enum class Rescale : uint8_t { kNone, kPool, kUpsample };

// A 3 x 3 convolution with reflection padding, applied after `input_rescale`.
struct ConvLayer {
  Rescale input_rescale = Rescale::kNone;
  ConvWeights conv;
};

// A scale and a shift per image and channel, as float32 (N, C). In a list of modulations, element i
// applies to the input of layer i; the list may be shorter than the layer sequence.
struct Modulation {
  at::Tensor scale;
  at::Tensor shift;
};

// Inference for a sequence of layers on feature maps (see feature_maps.h). Thread-safe.
class ConvNet {
 public:
  ConvNet(const std::vector<ConvLayer>& layers, Placement placement);

  // Overwrites `maps`. The result may be stored in the scratch memory of `executor`.
  at::Tensor operator()(at::Tensor maps, DeviceExecutor& executor,
                        std::span<const Modulation> modulations = {}) const;

 private:
  struct CompiledLayer {
    Rescale input_rescale;
    std::unique_ptr<FeatureMapConv> conv;
  };

  std::vector<CompiledLayer> layers_;
};

// `input` is an unpadded (N, C, H, W) tensor. Differentiable.
at::Tensor ApplyModulation(const at::Tensor& input, const Modulation& modulation);

// The differentiable equivalent of ConvNet, for training. `input` is an unpadded (N, C, H, W)
// tensor on the device of the weights.
at::Tensor RunWithGradients(std::span<const ConvLayer> layers, at::Tensor input,
                            std::span<const Modulation> modulations = {});

}  // namespace slideaug
