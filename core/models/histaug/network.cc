#include "core/models/histaug/network.h"

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include "core/runtime/aten.h"

namespace slideaug::histaug {
namespace {

at::Tensor NormalizeTokens(const at::Tensor& tokens) {
  return at::layer_norm(tokens, {tokens.size(-1)}, {}, {}, kNormEpsilon);
}

// Normalises centred heads in place. A GPU's layer_norm would launch a thread block for each head.
at::Tensor NormalizeHeads(const at::Tensor& heads) {
  const at::Tensor norms = at::linalg_vector_norm(heads, 2, -1, /*keepdim=*/true, at::kFloat);
  return heads.mul_(norms.square_().div_(heads.size(-1)).add_(kNormEpsilon).rsqrt_());
}

}  // namespace

Network::Linear::Linear(const LinearWeights& weights, Placement placement)
    : dense_(MakeDense(weights.weight, Epilogue::kBias, placement)),
      bias_(weights.bias.to(placement.device, placement.dtype)) {}

Network::Network(const Weights& weights, Placement placement)
    : dtype_(placement.dtype),
      token_width_(weights.token_width),
      head_count_(weights.head_count),
      input_scale_(weights.input_scale.to(placement.device)),
      input_shift_(weights.input_shift.to(placement.device)),
      positions_(weights.positions.to(placement.device)),
      head_(weights.head, placement) {
  const c10::Device device = placement.device;
  for (const auto& [table, expand, project] : weights.embeddings) {
    Embedding& embedding = embeddings_.emplace_back();
    if (table.defined()) {
      embedding.table = table.to(device);
    } else {
      embedding.expand = {expand.weight.flatten().to(device), expand.bias.to(device)};
      embedding.project = Linear(project, {device});
    }
  }
  for (const Weights::Block& block : weights.blocks) {
    blocks_.push_back({.query = {block.query, placement},
                       .key = {block.key, placement},
                       .value = {block.value, placement},
                       .attention_output = {block.attention_output, placement},
                       .expand = {block.expand, placement},
                       .project = {block.project, placement},
                       .query_gain = block.query_gain.to(device, dtype_),
                       .query_shift = block.query_shift.to(device, dtype_)});
  }
}

at::Tensor Network::EmbedCodes(const at::Tensor& codes) const {
  const int64_t transform_count = std::ssize(embeddings_);
  const at::Tensor indices = codes.to(at::kLong);
  std::vector<at::Tensor> tokens;
  for (int64_t index = 0; index < transform_count; ++index) {
    const auto& [table, expand, project] = embeddings_[index];
    tokens.push_back(table.defined()
                         ? table.index_select(0, indices.select(1, index))
                         : project(at::silu(at::addcmul(expand.bias, codes.narrow(1, index, 1),
                                                        expand.weight))));
  }
  const at::Tensor positions =
      positions_.index_select(0, indices.slice(1, transform_count).flatten());
  return NormalizeTokens(at::stack(tokens, 1).flatten(0, 1).add_(positions)).to(dtype_);
}

at::Tensor Network::AttendToTransforms(const Block& block, const at::Tensor& normalized_tokens,
                                       const at::Tensor& transform_tokens) const {
  // The tokens of all rows that share a code form one sequence.
  const int64_t code_count = transform_tokens.size(0) / std::ssize(embeddings_);
  const auto split_heads = [&](const at::Tensor& tokens) {
    return tokens.view({code_count, -1, head_count_, token_width_ / head_count_});
  };
  const at::Tensor queries =
      at::addcmul(block.query_shift, NormalizeHeads(split_heads(block.query(normalized_tokens))),
                  block.query_gain);
  const at::Tensor keys = NormalizeHeads(split_heads(block.key(transform_tokens)));
  const at::Tensor values = split_heads(block.value(transform_tokens));
  const at::Tensor heads = at::scaled_dot_product_attention(
      queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), /*attn_mask=*/{},
      /*dropout_p=*/0, /*is_causal=*/false, /*scale=*/1);
  return block.attention_output(heads.transpose(1, 2).contiguous().view({-1, token_width_}));
}

void Network::ComputeResiduals(const at::Tensor& standardized_rows, const at::Tensor& codes,
                               float strength) const {
  const at::Tensor transform_tokens = EmbedCodes(codes);
  const at::Tensor tokens = at::addcmul(input_shift_, standardized_rows, input_scale_)
                                .to(dtype_)
                                .view({-1, token_width_});
  for (const Block& block : blocks_) {
    tokens.add_(AttendToTransforms(block, NormalizeTokens(tokens), transform_tokens));
    at::Tensor hidden = block.expand(NormalizeTokens(tokens));
    tokens.add_(block.project(at::gelu_(hidden)));
  }
  const at::Tensor output = head_(NormalizeTokens(tokens).view(standardized_rows.sizes()));
  standardized_rows.sub_(output).mul_(-strength);
}

}  // namespace slideaug::histaug
