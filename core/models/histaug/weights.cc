#include "core/models/histaug/weights.h"

#include <cmath>
#include <string>
#include <utility>

#include "core/base/status.h"
#include "core/runtime/aten.h"

namespace slideaug::histaug {
namespace {

// Removes each tensor that it reads. Throws if one is missing or has another shape.
class TensorReader {
 public:
  explicit TensorReader(TensorMap tensors) : tensors_(std::move(tensors)) {}

  const TensorMap& unread_tensors() const { return tensors_; }

  at::Tensor ReadTensor(const std::string& name, at::IntArrayRef shape) {
    const absl::Status status = ValidateTensorShape(tensors_, name, shape);
    TORCH_CHECK(status.ok(), status.message());
    return tensors_.extract(name).mapped();
  }

  // Reads a linear layer or, if `weight_shape` has one dimension, a layer normalisation.
  LinearWeights ReadLayer(const std::string& name, at::IntArrayRef weight_shape) {
    const at::Tensor weight = ReadTensor(name + ".weight", weight_shape);
    return {weight, ReadTensor(name + ".bias", {weight.size(0)})};
  }

 private:
  TensorMap tensors_;
};

LinearWeights FoldNorm(const LinearWeights& norm, const LinearWeights& next_layer) {
  return {next_layer.weight * norm.weight, next_layer.bias + next_layer.weight.mv(norm.bias)};
}

at::Tensor CenterRows(const at::Tensor& rows) { return rows - rows.mean(-1, /*keepdim=*/true); }

// Makes each of `group_count` equal ranges of the outputs sum to zero.
LinearWeights CenterOutputs(const LinearWeights& layer, int64_t group_count = 1) {
  const auto center = [&](const at::Tensor& tensor) {
    const at::Tensor groups = tensor.unflatten(0, {group_count, -1});
    return (groups - groups.mean(1, /*keepdim=*/true)).flatten(0, 1);
  };
  return {center(layer.weight), center(layer.bias)};
}

// Returns the (tokens, token width) embeddings of the tokens' positions in a row.
at::Tensor ReadTokenPositions(TensorReader& reader) {
  return reader.ReadTensor("chunk_pos_embeddings_buffer", {-1, -1});
}

LinearWeights ReadHead(TensorReader& reader, int64_t token_count, int64_t token_width) {
  const auto [gain, shift] = reader.ReadLayer("norm", {token_width});
  const int64_t width = token_count * token_width;
  return FoldNorm({gain.repeat({token_count}), shift.repeat({token_count})},
                  reader.ReadLayer("head.0", {width, width}));
}

Weights::Embedding ReadEmbedding(TensorReader& reader, const TransformInfo& info, int64_t width) {
  const std::string name = absl::StrCat("transform_embeddings.", info.name);
  if (info.is_discrete())
    return {.table = CenterRows(reader.ReadTensor(name + ".weight", {info.value_count, width}))};
  return {.expand = reader.ReadLayer(name + ".0", {2 * width, 1}),
          .project = CenterOutputs(reader.ReadLayer(name + ".2", {width, 2 * width}))};
}

at::Tensor ReadTransformPositions(TensorReader& reader, int64_t transform_count, int64_t width) {
  // A learned embedding, or a sinusoidal one.
  for (const char* name : {"sequence_pos_embedding.weight", "sequence_pos_embedding"}) {
    if (reader.unread_tensors().contains(name))
      return CenterRows(reader.ReadTensor(name, {transform_count, width}));
  }
  return at::zeros({transform_count, width}, at::kFloat);
}

Weights::Block ReadBlock(TensorReader& reader, const std::string& prefix, int64_t width,
                         int64_t head_count) {
  const auto read_layer = [&](const char* name, at::IntArrayRef weight_shape) {
    return reader.ReadLayer(prefix + name, weight_shape);
  };
  const int64_t head_width = width / head_count;
  const LinearWeights query_norm = read_layer("attn.q_norm", {head_width});
  // The keys' shift adds the same value to all logits of a query, so the softmax cancels it.
  const at::Tensor key_gain =
      read_layer("attn.k_norm", {head_width}).weight / std::sqrt(head_width);
  const LinearWeights query =
      FoldNorm(read_layer("x_norm", {width}), read_layer("attn.q", {width, width}));
  const auto [key_value_weight, key_value_bias] =
      FoldNorm(read_layer("z_norm", {width}), read_layer("attn.kv", {2 * width, width}));
  const LinearWeights expand =
      FoldNorm(read_layer("norm2", {width}), read_layer("mlp.fc1", {-1, width}));
  return {.query = CenterOutputs(query, head_count),
          .key = CenterOutputs(
              {key_value_weight.slice(0, 0, width), key_value_bias.slice(0, 0, width)}, head_count),
          .value = {key_value_weight.slice(0, width), key_value_bias.slice(0, width)},
          .attention_output = CenterOutputs(read_layer("attn.proj", {width, width})),
          .expand = expand,
          .project = CenterOutputs(read_layer("mlp.fc2", {width, expand.bias.numel()})),
          .query_gain = query_norm.weight * key_gain,
          .query_shift = query_norm.bias * key_gain};
}

absl::StatusOr<Weights> ReadWeights(const ModelFile& file) {
  ABSL_ASSIGN_OR_RETURN(const TransformSampler sampler, TransformSampler::FromMetadata(file));
  ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ToTensors(file.tensors));
  TensorReader reader(ExtractByPrefix(tensors, kTensorPrefix));
  const at::Tensor token_positions = ReadTokenPositions(reader);
  Weights weights{.token_count = token_positions.size(0), .token_width = token_positions.size(1)};
  const int64_t width = weights.token_width;

  const std::string query_norm_name = "blocks.0.attn.q_norm.weight";
  ABSL_RETURN_IF_ERROR(ValidateTensorShape(reader.unread_tensors(), query_norm_name, {-1}));
  const int64_t head_width = reader.unread_tensors().at(query_norm_name).numel();
  if (width % head_width != 0) {
    return MakeInvalidArgumentError("the head width must divide the token width, ", width, "; got ",
                                    head_width);
  }
  weights.head_count = width / head_width;

  for (const char* name : {"mean", "scale"})
    ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, name, {token_positions.numel()}));
  const at::Tensor& mean = tensors.at("mean");
  const at::Tensor& scale = tensors.at("scale");
  if (const auto min_scale = scale.min().item<float>(); min_scale <= 0)
    return MakeInvalidArgumentError("tensor 'scale' must be positive; got ", min_scale);
  weights.input_scale = scale;
  weights.input_shift = mean + token_positions.flatten();
  const LinearWeights head = ReadHead(reader, weights.token_count, width);
  weights.head = {head.weight / scale.unsqueeze(1), (head.bias - mean) / scale};

  for (const TransformSetting& setting : sampler.settings())
    weights.embeddings.push_back(ReadEmbedding(reader, setting.info, width));
  weights.positions = ReadTransformPositions(reader, std::ssize(weights.embeddings), width);
  for (std::string prefix = "blocks.0."; reader.unread_tensors().contains(prefix + "attn.q.weight");
       prefix = absl::StrCat("blocks.", weights.blocks.size(), ".")) {
    weights.blocks.push_back(ReadBlock(reader, prefix, width, weights.head_count));
  }
  if (!reader.unread_tensors().empty()) {
    return MakeInvalidArgumentError("tensor '", reader.unread_tensors().begin()->first,
                                    "' is not part of the published HistAug architecture, and "
                                    "variants of it are not supported");
  }
  return weights;
}

}  // namespace

absl::StatusOr<Weights> Weights::FromFile(const ModelFile& file) {
  return ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument,
                                   [&] { return ReadWeights(file); });
}

absl::StatusOr<TensorMap> EstimateStandardization(const TensorMap& tensors) {
  return ConvertExceptionsToStatus(
      absl::StatusCode::kInvalidArgument, [&]() -> absl::StatusOr<TensorMap> {
        TensorReader reader(tensors);
        const at::Tensor token_positions = ReadTokenPositions(reader);
        const auto [weight, bias] =
            ReadHead(reader, token_positions.size(0), token_positions.size(1));
        const at::Tensor variance = weight.square().sum(1);
        const at::Tensor min_scale = variance.mean().sqrt() * kMinRelativeScale;
        return TensorMap{{"mean", bias}, {"scale", variance.sqrt().maximum(min_scale)}};
      });
}

}  // namespace slideaug::histaug
