#include "core/ops/conv_net.h"

#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/reflection_pad2d.h>
#include <ATen/ops/upsample_nearest2d.h>

#include "core/ops/feature_maps.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

// Returns the number of channels that rounds `channel_count` up to a multiple of kChannelMultiple.
int64_t GetChannelPadding(int64_t channel_count) { return -channel_count & (kChannelMultiple - 1); }

ConvWeights PadChannels(const ConvWeights& conv) {
  const int64_t output_padding = GetChannelPadding(conv.weight.size(0));
  const int64_t input_padding = GetChannelPadding(conv.weight.size(1));
  return {at::constant_pad_nd(conv.weight, {0, 0, 0, 0, 0, input_padding, 0, output_padding}),
          at::constant_pad_nd(conv.bias, {0, output_padding}), conv.relu};
}

// `values` is (N, C). The result is contiguous.
at::Tensor PadChannels(const at::Tensor& values) {
  const int64_t padding = GetChannelPadding(values.size(1));
  return padding == 0 ? values.contiguous() : at::constant_pad_nd(values, {0, padding});
}

}  // namespace

ConvNet::ConvNet(const std::vector<ConvLayer>& layers, Placement placement) {
  for (const auto& [input_rescale, conv] : layers) {
    const bool upsample = input_rescale == Rescale::kUpsample;
    layers_.push_back({input_rescale, MakeFeatureMapConv(PadChannels(conv), upsample, placement)});
  }
}

at::Tensor ConvNet::operator()(at::Tensor maps, DeviceExecutor& executor,
                               std::span<const Modulation> modulations) const {
  auto modulation = modulations.begin();
  for (const auto& [input_rescale, conv] : layers_) {
    if (modulation != modulations.end()) {
      ApplyChannelAffine(maps, PadChannels(modulation->scale), PadChannels(modulation->shift));
      ++modulation;
    }
    if (input_rescale == Rescale::kPool) maps = ApplyMaxPooling(maps, executor);
    // Reflection padding after upsampling equals replication padding before it.
    input_rescale == Rescale::kUpsample ? ReplicateBorder(maps) : ReflectBorder(maps);
    maps = (*conv)(maps, executor);
  }
  return maps;
}

at::Tensor ApplyModulation(const at::Tensor& input, const Modulation& modulation) {
  return at::addcmul(modulation.shift.unsqueeze(2).unsqueeze(3), input,
                     modulation.scale.unsqueeze(2).unsqueeze(3));
}

at::Tensor RunWithGradients(std::span<const ConvLayer> layers, at::Tensor input,
                            std::span<const Modulation> modulations) {
  at::Tensor hidden = std::move(input);
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto& [input_rescale, conv] = layers[i];
    if (i < modulations.size()) hidden = ApplyModulation(hidden, modulations[i]);
    if (input_rescale == Rescale::kPool)
      hidden = at::max_pool2d(hidden, 2, 2, 0, 1, /*ceil_mode=*/true);
    if (input_rescale == Rescale::kUpsample)
      hidden = at::upsample_nearest2d(hidden, {2 * hidden.size(2), 2 * hidden.size(3)}, 2.0, 2.0);
    hidden = at::conv2d(at::reflection_pad2d(hidden, {1, 1, 1, 1}), conv.weight, conv.bias);
    if (conv.relu) hidden = hidden.relu();
  }
  return hidden;
}

}  // namespace slideaug
