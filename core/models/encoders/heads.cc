// The layers that vision-language models put after their transformer. They are small, so they
// always run in float32.

#include "core/models/encoders/heads.h"

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "core/base/status.h"

namespace slideaug {
namespace {

constexpr int64_t kPoolerHeadCount = 8;
constexpr double kLayerNormEpsilon = 1e-5;

// A linear layer or a layer normalisation.
struct Affine {
  at::Tensor weight;
  at::Tensor bias;  // May be undefined.

  Affine ToDevice(c10::Device device) const {
    return {weight.to(device), bias.defined() ? bias.to(device) : bias};
  }
  // Not addmm, which may use TF32 on a GPU.
  at::Tensor ApplyLinear(const at::Tensor& input) const {
    const at::Tensor output = input.matmul(weight.t());
    return bias.defined() ? output + bias : output;
  }
  at::Tensor ApplyLayerNorm(const at::Tensor& input) const {
    return at::layer_norm(input, weight.sizes(), weight, bias, kLayerNormEpsilon);
  }
};

Affine ReadAffine(StateDict& weights, const std::string& name) {
  return {weights.ReadTensor(name + ".weight"),
          weights.HasTensor(name + ".bias") ? weights.ReadTensor(name + ".bias") : at::Tensor()};
}

// One learned query attends to all tokens. CONCH uses nn.MultiheadAttention for this, and CONCH
// v1.5 uses linear layers without biases.
EncoderHead LoadAttentionalPooler(StateDict& weights, EncoderOutput output, c10::Device device) {
  const std::string prefix = "attn_pool_contrast.";
  Affine query_layer, key_layer, value_layer, output_layer;
  if (output == EncoderOutput::kConchPooling) {
    const std::vector biases = weights.ReadTensor(prefix + "attn.in_proj_bias").chunk(3);
    query_layer = {weights.ReadTensor(prefix + "attn.q_proj_weight"), biases.at(0)};
    key_layer = {weights.ReadTensor(prefix + "attn.k_proj_weight"), biases.at(1)};
    value_layer = {weights.ReadTensor(prefix + "attn.v_proj_weight"), biases.at(2)};
    output_layer = ReadAffine(weights, prefix + "attn.out_proj");
  } else {
    const std::vector key_and_value = weights.ReadTensor(prefix + "to_kv.weight").chunk(2);
    query_layer = ReadAffine(weights, prefix + "to_q");
    key_layer = {key_and_value.at(0)};
    value_layer = {key_and_value.at(1)};
    output_layer = ReadAffine(weights, prefix + "to_out");
  }
  const at::Tensor query = query_layer.ApplyLinear(
      ReadAffine(weights, prefix + "ln_q").ApplyLayerNorm(weights.ReadTensor(prefix + "query")[0]));
  return [query = query.view({1, kPoolerHeadCount, 1, -1}).to(device),
          token_norm = ReadAffine(weights, prefix + "ln_k").ToDevice(device),
          key_layer = key_layer.ToDevice(device), value_layer = value_layer.ToDevice(device),
          output_layer = output_layer.ToDevice(device),
          output_norm =
              ReadAffine(weights, "ln_contrast").ToDevice(device)](const at::Tensor& tokens) {
    const at::Tensor context = token_norm.ApplyLayerNorm(tokens.to(at::kFloat));
    const auto project_heads = [&](const Affine& layer) {
      return layer.ApplyLinear(context).unflatten(2, {kPoolerHeadCount, -1}).transpose(1, 2);
    };
    const at::Tensor attention =
        at::scaled_dot_product_attention(query.expand({tokens.size(0), -1, -1, -1}),
                                         project_heads(key_layer), project_heads(value_layer));
    return output_norm.ApplyLayerNorm(output_layer.ApplyLinear(attention.flatten(1)));
  };
}

EncoderHead LoadKeepProjection(StateDict& weights, c10::Device device) {
  return [input_layer = ReadAffine(weights, "visual_head.0").ToDevice(device),
          output_layer =
              ReadAffine(weights, "visual_head.2").ToDevice(device)](const at::Tensor& token) {
    const at::Tensor features =
        output_layer.ApplyLinear(at::gelu(input_layer.ApplyLinear(token.to(at::kFloat))));
    return features / features.norm(2, {1}, /*keepdim=*/true).clamp_min(1e-12);
  };
}

}  // namespace

bool IsAttentionalPooling(EncoderOutput output) {
  return output == EncoderOutput::kConchPooling || output == EncoderOutput::kConch15Pooling;
}

absl::StatusOr<EncoderHead> LoadEncoderHead(StateDict weights, EncoderOutput output,
                                            c10::Device device) {
  // If a marker is missing, reading the head reports that.
  if (IsAttentionalPooling(output)) {
    ABSL_RETURN_IF_ERROR(weights.DetectPrefix("attn_pool_contrast.query").status());
    return LoadAttentionalPooler(weights, output, device);
  }
  if (output == EncoderOutput::kKeepProjection) {
    ABSL_RETURN_IF_ERROR(weights.DetectPrefix("visual_head.0.weight").status());
    return LoadKeepProjection(weights, device);
  }
  if (output == EncoderOutput::kClipProjection) {
    ABSL_RETURN_IF_ERROR(weights.DetectPrefix("visual_projection.weight").status());
    return [layer = ReadAffine(weights, "visual_projection").ToDevice(device)](
               const at::Tensor& token) { return layer.ApplyLinear(token.to(at::kFloat)); };
  }
  return std::identity();
}

}  // namespace slideaug
