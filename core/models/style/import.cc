#include "core/models/style/import.h"

#include <re2/re2.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "core/base/status.h"
#include "core/io/weights/torch_file.h"
#include "core/models/style/network.h"
#include "core/runtime/aten.h"
#include "core/runtime/tensors.h"

namespace slideaug {
namespace {

struct StoredConv {
  // If true, `layer_id` is 10 * block + layer. Otherwise it is an index in a Sequential.
  bool is_keyed_by_block = false;
  int layer_id = 0;
  ConvWeights conv;
};

// Returns the convolutions in order of increasing `layer_id`.
absl::StatusOr<std::vector<StoredConv>> ReadConvolutions(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const TorchFile file, TorchFile::Open(path));
  std::map<int, StoredConv> convs_by_id;
  for (const std::string& name : file.ListArrayNames()) {
    std::string layer_name;
    std::string conv_prefix;
    std::string digits;
    if (!RE2::FullMatch(name, R"(((?:.*\.)?(conv)?(\d_?\d?))\.weight)", &layer_name, &conv_prefix,
                        &digits))
      continue;
    std::erase(digits, '_');
    ABSL_ASSIGN_OR_RETURN(const Array weight, file.ReadArray(name));
    ABSL_ASSIGN_OR_RETURN(const Array bias, file.ReadArray(layer_name + ".bias"));
    ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ToTensors({{name, weight}, {"bias", bias}}));
    const int layer_id = std::stoi(digits);
    // Layer 0 may be a 1 x 1 convolution that normalises the colours.
    const int64_t kernel_size =
        layer_id == 0 && weight.shape == std::vector<int64_t>{3, 3, 1, 1} ? 1 : 3;
    ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, name, {-1, -1, kernel_size, kernel_size}));
    if (convs_by_id.contains(layer_id)) {
      return MakeInvalidArgumentError(
          "the file contains more than one network: two layers are numbered ", layer_id);
    }
    convs_by_id[layer_id] = {
        !conv_prefix.empty(), layer_id, {tensors.at(name), tensors.at("bias")}};
  }
  if (convs_by_id.size() < 2) {
    return MakeInvalidArgumentError(
        "expected at least 2 convolutions named like 2.weight or conv21.weight; got ",
        convs_by_id.size());
  }
  return convs_by_id | std::views::values | std::ranges::to<std::vector>();
}

// Infers which convolutions follow a pooling or upsampling layer. A Sequential repeats padding,
// convolution and ReLU, so an index gap of 4 instead of 3 indicates such a layer. With block keys,
// it lies between two blocks.
absl::StatusOr<std::vector<ConvLayer>> BuildLayerSequence(const std::vector<StoredConv>& convs,
                                                          Rescale rescale) {
  std::vector<ConvLayer> layers = {{.conv = convs[0].conv}};
  for (const auto& [previous, current] : convs | std::views::pairwise) {
    const int gap = current.layer_id - previous.layer_id;
    if (!current.is_keyed_by_block && gap != 3 && gap != 4) {
      return MakeInvalidArgumentError(
          "the indices of consecutive convolutions must differ by 3 or 4 (padding, convolution, "
          "ReLU); got ",
          previous.layer_id, " and ", current.layer_id,
          "; a network with zero padding, such as torchvision's VGG, is not supported");
    }
    const bool has_rescale =
        current.is_keyed_by_block ? previous.layer_id / 10 != current.layer_id / 10 : gap == 4;
    layers.push_back({has_rescale ? rescale : Rescale::kNone, current.conv});
  }
  return layers;
}

absl::StatusOr<std::vector<ConvLayer>> ReadEncoder(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(std::vector<StoredConv> convs, ReadConvolutions(path));
  if (convs[1].conv.weight.size(1) == 3 && convs[0].conv.weight.size(2) == 1) {
    convs[1].conv =
        FoldInputAffine(convs[1].conv, convs[0].conv.weight.view({3, 3}), convs[0].conv.bias);
    convs.erase(convs.begin());
  }
  if (const int64_t channel_count = convs[0].conv.weight.size(1); channel_count != 3) {
    return MakeInvalidArgumentError("an encoder must have 3 input channels (RGB); got ",
                                    channel_count, "; is it the decoder?");
  }
  return BuildLayerSequence(convs, Rescale::kPool);
}

absl::StatusOr<std::vector<ConvLayer>> ReadDecoder(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(std::vector<StoredConv> convs, ReadConvolutions(path));
  // Block keys mirror the encoder's, so the decoder runs them in decreasing order.
  if (convs[0].is_keyed_by_block) std::ranges::reverse(convs);
  if (const int64_t channel_count = convs.back().conv.weight.size(0); channel_count != 3) {
    return MakeInvalidArgumentError("a decoder must have 3 output channels (RGB); got ",
                                    channel_count, "; is it the encoder?");
  }
  if (convs[0].conv.weight.size(2) == 1) {
    return MakeInvalidArgumentError(
        "a decoder must start with a 3 x 3 convolution; got 1 x 1; is it the encoder?");
  }
  return BuildLayerSequence(convs, Rescale::kUpsample);
}

absl::StatusOr<ModelFile> ConvertToModelFile(const Path& encoder_path, const Path& decoder_path) {
  StyleNetwork network;
  ABSL_ASSIGN_OR_RETURN(network.encoder,
                        AnnotateStatus(encoder_path.string(), ReadEncoder(encoder_path)));
  ABSL_ASSIGN_OR_RETURN(network.decoder,
                        AnnotateStatus(decoder_path.string(), ReadDecoder(decoder_path)));
  // The decoder has one layer for each encoder layer that is used.
  if (network.encoder.size() > network.decoder.size())
    network.encoder.resize(network.decoder.size());
  ABSL_RETURN_IF_ERROR(
      AnnotateStatus("the encoder and the decoder do not match", network.Validate()));
  ModelFile file = network.ToFile();
  file.metadata["provenance"] = absl::StrCat("imported from ", encoder_path.filename().string(),
                                             " and ", decoder_path.filename().string());
  return file;
}

}  // namespace

absl::StatusOr<ModelFile> ImportAdaIn(const Path& encoder_path, const Path& decoder_path) {
  return ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument,
                                   [&] { return ConvertToModelFile(encoder_path, decoder_path); });
}

absl::StatusOr<std::vector<ConvLayer>> ImportEncoder(const Path& encoder_path, int depth) {
  ABSL_ASSIGN_OR_RETURN(
      std::vector<ConvLayer> layers,
      AnnotateStatus(encoder_path.string(),
                     ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument,
                                               [&] { return ReadEncoder(encoder_path); })));
  size_t layer_count = 1;
  int block_number = 1;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (layers[i].input_rescale == Rescale::kPool && ++block_number <= depth) layer_count = i + 1;
  }
  layers.resize(layer_count);
  return layers;
}

}  // namespace slideaug
