#include "client/trainer/tiles/tile_network.h"

#include <ATen/ops/batch_norm.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <re2/re2.h>

#include <vector>

#include "absl/strings/str_join.h"
#include "core/base/digest.h"
#include "core/base/files.h"
#include "core/io/weights/sha256.h"
#include "core/models/encoders/source.h"
#include "core/models/encoders/state_dict.h"
#include "core/ops/noise.h"
#include "core/runtime/aten.h"

namespace slideaug::trainer {

namespace {

// The last element is the unit that produces the network's final feature maps.
std::vector<ConvUnit> ListConvUnits(const ResidualLayout& layout) {
  std::vector<ConvUnit> units = {layout.stem};
  for (const ResidualLayout::Block& block : layout.blocks) {
    if (block.shortcut) units.push_back(*block.shortcut);
    units.append_range(block.main_branch);
  }
  if (layout.head) units.push_back(*layout.head);
  return units;
}

}  // namespace

absl::StatusOr<TileNetwork> TileNetwork::LoadPretrained(const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const EncoderSource source, EncoderSource::Resolve({name}));
  // An allowlist, because many timm variants differ from these architectures in ways that cannot
  // be inferred from their weights.
  static const RE2 supported_pattern(R"(resnet(18|34|50|101|152)|mobilenetv2_(050|100|140))");
  if (!RE2::FullMatch(source.architecture, supported_pattern)) {
    return MakeInvalidArgumentError(
        "--arch must be one of timm's resnet18 to resnet152 or mobilenetv2_{050,100,140}, with its "
        "config.json; got architecture '",
        source.architecture, "'");
  }
  if (source.input.mean.empty()) {
    return MakeInvalidArgumentError(
        "--arch must be a timm model whose config.json has the input mean and std");
  }
  ABSL_ASSIGN_OR_RETURN(StateDict state_dict, StateDict::Open(source.weights_path));
  TileNetwork network;
  network.architecture_ = source.architecture;
  ABSL_ASSIGN_OR_RETURN(const std::string file_contents, ReadFile(source.weights_path));
  network.digest_ = ComputeSha256(file_contents);
  network.layout_ = source.architecture.starts_with("resnet") ? InferResNetLayout(state_dict)
                                                              : InferMobileNetV2Layout(state_dict);
  const auto load_tensor = [&](const std::string& tensor_name) {
    network.pretrained_weights_[tensor_name] = state_dict.ReadTensor(tensor_name);
  };
  for (const ConvUnit& unit : ListConvUnits(network.layout_)) {
    load_tensor(unit.conv_name + ".weight");
    for (const char* suffix : {".weight", ".bias", ".running_mean", ".running_var"})
      load_tensor(unit.norm_name + suffix);
  }
  ABSL_RETURN_IF_ERROR(state_dict.ValidateAllTensorsRead());
  network.config_digest_ =
      ComputeDigest(absl::StrJoin(source.input.mean, ","), absl::StrJoin(source.input.stddev, ","));
  network.input_mean_ = at::tensor(source.input.mean).view({3, 1, 1});
  network.input_stddev_ = at::tensor(source.input.stddev).view({3, 1, 1});
  return network;
}

TensorMap TileNetwork::InitializeWeights(int64_t class_count, uint64_t random_key) const {
  TensorMap weights = pretrained_weights_;
  const int64_t feature_width =
      weights.at(ListConvUnits(layout_).back().conv_name + ".weight").size(0);
  weights["head.weight"] =
      at::randn({class_count, feature_width}, CreateSeededGenerator(c10::kCPU, random_key)) * 0.01;
  weights["head.bias"] = at::zeros({class_count});
  return weights;
}

at::Tensor TileNetwork::RunForwardPass(const TensorMap& weights, const at::Tensor& images,
                                       std::optional<double> batch_norm_momentum) const {
  const auto apply_unit = [&](const ConvUnit& unit, const at::Tensor& input) {
    const at::Tensor& kernel = weights.at(unit.conv_name + ".weight");
    const std::string& norm_name = unit.norm_name;
    return at::batch_norm(
        at::conv2d(input, kernel, /*bias=*/{}, unit.stride, /*padding=*/kernel.size(2) / 2,
                   /*dilation=*/1, /*groups=*/input.size(1) / kernel.size(1)),
        weights.at(norm_name + ".weight"), weights.at(norm_name + ".bias"),
        weights.at(norm_name + ".running_mean"), weights.at(norm_name + ".running_var"),
        /*training=*/batch_norm_momentum.has_value(), batch_norm_momentum.value_or(0), /*eps=*/1e-5,
        /*cudnn_enabled=*/true);
  };
  const auto apply_activation = [&](const at::Tensor& input) {
    return layout_.has_inverted_residuals ? at::hardtanh(input, 0, 6) : input.relu();
  };
  at::Tensor features =
      (images - input_mean_.to(images.device())) / input_stddev_.to(images.device());
  features = apply_activation(
      apply_unit(layout_.stem, features.contiguous(at::MemoryFormat::ChannelsLast)));
  if (layout_.has_stem_pooling) features = at::max_pool2d(features, 3, 2, 1);
  for (const auto& [main_branch, shortcut, stride] : layout_.blocks) {
    at::Tensor residual = features;
    for (const ConvUnit& unit : main_branch) {
      residual = apply_unit(unit, residual);
      if (&unit != &main_branch.back()) residual = apply_activation(residual);
    }
    if (layout_.has_inverted_residuals) {
      const bool preserves_shape = stride == 1 && features.size(1) == residual.size(1);
      features = preserves_shape ? features + residual : residual;
    } else {
      features =
          apply_activation(residual + (shortcut ? apply_unit(*shortcut, features) : features));
    }
  }
  if (layout_.head) features = apply_activation(apply_unit(*layout_.head, features));
  return at::linear(features.mean({2, 3}), weights.at("head.weight"), weights.at("head.bias"));
}

}  // namespace slideaug::trainer
