#include "core/models/style/network.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "core/io/weights/sha256.h"
#include "core/models/style/conditioning.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

constexpr std::string_view kAdaInArchitecture = "adain";
constexpr std::string_view kStudentArchitecture = "adain-student";
constexpr std::string_view kConditionerPrefix = "conditioner.";

// The metadata value `<module_name>_layout` lists the operations, such as "conv conv pool conv".
absl::StatusOr<std::vector<ConvLayer>> ReadLayers(const ModelFile& file, const TensorMap& tensors,
                                                  const std::string& module_name) {
  const std::string layout_key = module_name + "_layout";
  std::vector<ConvLayer> layers;
  Rescale pending_rescale = Rescale::kNone;
  for (const std::string_view token : absl::StrSplit(file.GetMetadata(layout_key), ' ')) {
    if (pending_rescale == Rescale::kNone && (token == "pool" || token == "up")) {
      pending_rescale = token == "pool" ? Rescale::kPool : Rescale::kUpsample;
      continue;
    }
    if (token != "conv")
      return MakeInvalidArgumentError(layout_key, " has an unexpected token '", token, "'");
    const std::string name = absl::StrCat(module_name, ".", layers.size());
    ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, name + ".weight", {-1, -1, 3, 3}));
    ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, name + ".bias", {-1}));
    layers.push_back({.input_rescale = std::exchange(pending_rescale, Rescale::kNone)});
  }
  return ReplaceLayerTensors(layers, ExtractByPrefix(tensors, module_name + "."));
}

void WriteLayers(const std::vector<ConvLayer>& layers, const std::string& module_name,
                 ModelFile& file) {
  std::vector<std::string_view> tokens;
  for (const ConvLayer& layer : layers) {
    if (layer.input_rescale != Rescale::kNone)
      tokens.emplace_back(layer.input_rescale == Rescale::kPool ? "pool" : "up");
    tokens.emplace_back("conv");
  }
  file.metadata[module_name + "_layout"] = absl::StrJoin(tokens, " ");
  file.tensors.merge(ToArrays(AddNamePrefix(GetLayerTensors(layers), module_name + ".")));
}

// Returns the number of output channels of the last layer.
absl::StatusOr<int64_t> ValidateLayers(const std::vector<ConvLayer>& layers,
                                       std::string_view module_name, int64_t input_channel_count) {
  if (layers.empty() || layers[0].input_rescale == Rescale::kPool)
    return MakeInvalidArgumentError("the ", module_name, " must start with a convolution");
  int64_t channel_count = input_channel_count;
  for (const auto& [index, layer] : std::views::enumerate(layers)) {
    const ConvWeights& conv = layer.conv;
    if (conv.weight.size(1) != channel_count) {
      return MakeInvalidArgumentError(module_name, " layer ", index, " must have ", channel_count,
                                      " input channels; got ", conv.weight.size(1));
    }
    channel_count = conv.weight.size(0);
    if (conv.bias.numel() != channel_count) {
      return MakeInvalidArgumentError(module_name, " layer ", index, " must have ", channel_count,
                                      " bias values; got ", conv.bias.numel());
    }
  }
  return channel_count;
}

int64_t CountRescales(const std::vector<ConvLayer>& layers, Rescale rescale) {
  return std::ranges::count(layers, rescale, &ConvLayer::input_rescale);
}

}  // namespace

absl::StatusOr<StyleNetwork> StyleNetwork::FromFile(const ModelFile& file) {
  const bool is_student = file.GetMetadata("architecture") == kStudentArchitecture;
  ABSL_RETURN_IF_ERROR(
      file.ValidateKind(kKind, is_student ? kStudentArchitecture : kAdaInArchitecture));
  ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ToTensors(file.tensors));
  StyleNetwork network;
  ABSL_ASSIGN_OR_RETURN(network.encoder, ReadLayers(file, tensors, "encoder"));
  ABSL_ASSIGN_OR_RETURN(network.decoder, ReadLayers(file, tensors, "decoder"));
  if (is_student) {
    network.student = {.conditioner = ExtractByPrefix(tensors, kConditionerPrefix)};
    ABSL_ASSIGN_OR_RETURN(network.student->style_encoder,
                          ReadLayers(file, tensors, "style_encoder"));
  }
  ABSL_RETURN_IF_ERROR(network.Validate());
  network.decoder.back().conv.relu = false;
  return network;
}

ModelFile StyleNetwork::ToFile() const {
  ModelFile file{.metadata = {{"kind", std::string(kKind)},
                              {"architecture",
                               std::string(student ? kStudentArchitecture : kAdaInArchitecture)},
                              {"width", absl::StrCat(style_channel_count())}}};
  WriteLayers(encoder, "encoder", file);
  WriteLayers(decoder, "decoder", file);
  if (student) {
    WriteLayers(student->style_encoder, "style_encoder", file);
    file.tensors.merge(ToArrays(AddNamePrefix(student->conditioner, kConditionerPrefix)));
  }
  return file;
}

absl::Status StyleNetwork::Validate() const {
  const int64_t pixel_channel_count = int64_t{3} * unshuffle_factor() * unshuffle_factor();
  ABSL_ASSIGN_OR_RETURN(const int64_t feature_channel_count,
                        ValidateLayers(encoder, "encoder", pixel_channel_count));
  ABSL_ASSIGN_OR_RETURN(const int64_t output_channel_count,
                        ValidateLayers(decoder, "decoder", feature_channel_count));
  if (output_channel_count != pixel_channel_count) {
    return MakeInvalidArgumentError("the decoder must have ", pixel_channel_count,
                                    " output channels (RGB); got ", output_channel_count);
  }
  if (CountRescales(encoder, Rescale::kUpsample) + CountRescales(decoder, Rescale::kPool) > 0)
    return MakeInvalidArgumentError("the encoder must not upsample, and the decoder must not pool");
  const int64_t pooling_count = CountRescales(encoder, Rescale::kPool);
  const int64_t upsampling_count = CountRescales(decoder, Rescale::kUpsample);
  if (upsampling_count != pooling_count) {
    return MakeInvalidArgumentError("the decoder must have ", pooling_count,
                                    " upsampling layers to mirror the encoder's pooling; got ",
                                    upsampling_count);
  }
  if (!student) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(ValidateLayers(student->style_encoder, "style encoder", 3).status());
  for (const auto& [index, layer] : std::views::enumerate(decoder)) {
    if (layer.conv.weight.size(1) != feature_channel_count) {
      return MakeInvalidArgumentError("every decoder layer of a student must have ",
                                      feature_channel_count, " input channels; layer ", index,
                                      " has ", layer.conv.weight.size(1));
    }
  }
  return ValidateConditioner(student->conditioner,
                             {style_channel_count(), feature_channel_count, std::ssize(decoder)});
}

// Style banks store this digest, so its input must not change.
std::string StyleNetwork::ComputeStyleEncoderDigest() const {
  std::string bytes;
  for (const auto& [input_rescale, conv] : style_encoder()) {
    absl::StrAppend(&bytes, static_cast<int>(input_rescale), ToArray(conv.weight).bytes,
                    ToArray(conv.bias).bytes);
  }
  return ComputeSha256(bytes);
}

TensorMap GetLayerTensors(const std::vector<ConvLayer>& layers) {
  TensorMap tensors;
  for (const auto& [index, layer] : std::views::enumerate(layers)) {
    tensors[absl::StrCat(index, ".weight")] = layer.conv.weight;
    tensors[absl::StrCat(index, ".bias")] = layer.conv.bias;
  }
  return tensors;
}

std::vector<ConvLayer> ReplaceLayerTensors(std::vector<ConvLayer> layers,
                                           const TensorMap& tensors) {
  for (auto&& [index, layer] : std::views::enumerate(layers)) {
    layer.conv.weight = tensors.at(absl::StrCat(index, ".weight"));
    layer.conv.bias = tensors.at(absl::StrCat(index, ".bias"));
  }
  return layers;
}

ConvWeights FoldInputAffine(const ConvWeights& conv, const at::Tensor& matrix,
                            const at::Tensor& shift) {
  const at::Tensor ohwi_weight = conv.weight.to(at::kDouble).permute({0, 2, 3, 1});
  return {
      ohwi_weight.matmul(matrix.to(at::kDouble)).permute({0, 3, 1, 2}).to(at::kFloat).contiguous(),
      (conv.bias + ohwi_weight.matmul(shift.to(at::kDouble)).sum({1, 2})).to(at::kFloat),
      conv.relu};
}

ConvWeights FoldInputScaling(const ConvWeights& conv, double scale, double shift) {
  return {conv.weight * scale, conv.bias.add(conv.weight.sum({1, 2, 3}), shift), conv.relu};
}

ConvWeights FoldOutputScaling(const ConvWeights& conv, double scale, double shift) {
  return {conv.weight * scale, conv.bias * scale + shift, /*relu=*/false};
}

}  // namespace slideaug
