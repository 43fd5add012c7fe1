#include "core/models/diffusion/paired_conditioner.h"

#include <algorithm>

#include "core/models/diffusion/paired.h"
#include "core/ops/rows.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

constexpr int64_t kEmbeddingWidth = PairedNetwork::kEmbeddingWidth;
constexpr int64_t kHiddenWidth = PairedNetwork::kHiddenWidth;

// The style column is not an input of the dense layers, so it holds a 1 that adds the bias.
at::Tensor ConcatenateCodeWeights(const TensorMap& weights) {
  const at::Tensor weight = at::cat(
      {weights.at("shift.weight"), weights.at("embedding.weight"), weights.at("view_scales").t()});
  const at::Tensor& bias = weights.at("shift.bias");
  weight.select(1, ViewEncoder::kStyleColumn).zero_().narrow(0, 0, bias.numel()).copy_(bias);
  return weight;
}

// The last input is a 1 that adds the bias.
at::Tensor ConcatenateEmbeddingWeights(const TensorMap& weights) {
  const at::Tensor weight = at::cat(
      {weights.at("offset.weight"), weights.at("gain.weight"), weights.at("deviation.weight")});
  const at::Tensor bias = at::cat(
      {weights.at("offset.bias"), weights.at("gain.bias") + 1, weights.at("deviation.bias")});
  return at::cat({weight, bias.unsqueeze(1)}, 1);
}

}  // namespace

PairedConditioner::PairedConditioner(const TensorMap& weights)
    : rank_(weights.at("shift.weight").size(0)),
      code_width_(weights.at("shift.weight").size(1)),
      style_embeddings_(weights.at("styles").contiguous()),
      code_layer_(MakeRowLayer(ConcatenateCodeWeights(weights))),
      embedding_layer_(MakeRowLayer(ConcatenateEmbeddingWeights(weights))) {}

// The buffer holds the outputs of both layers, followed by scratch memory for their inputs.
int64_t PairedConditioner::GetBufferSize(int64_t code_count) const {
  return code_count *
             (code_layer_.GetOutputStride() + embedding_layer_.GetOutputStride() +
              std::max(code_layer_.GetPackedRowSize(), embedding_layer_.GetPackedRowSize())) +
         RowLayer::PadWidth(std::max(code_width_, kEmbeddingWidth + 1));
}

void PairedConditioner::ComputeTerms(std::span<const float> codes, float* buffer) const {
  const int64_t code_count = std::ssize(codes) / code_width_;
  float* embedding_outputs = buffer + code_count * code_layer_.GetOutputStride();
  float* row = embedding_outputs + code_count * embedding_layer_.GetOutputStride();
  float* packed_rows = row + RowLayer::PadWidth(std::max(code_width_, kEmbeddingWidth + 1));
  for (int64_t index = 0; index < code_count; ++index) {
    std::copy_n(&codes[index * code_width_], code_width_, row);
    row[ViewEncoder::kStyleColumn] = 1;
    code_layer_.PackRow(row, index, packed_rows);
  }
  code_layer_.MultiplyRows(packed_rows, code_count, buffer);

  for (int64_t index = 0; index < code_count; ++index) {
    const auto style_index =
        static_cast<int64_t>(codes[index * code_width_ + ViewEncoder::kStyleColumn]);
    const float* style = style_embeddings_.const_data_ptr<float>() + style_index * kEmbeddingWidth;
    const float* embedding = buffer + index * code_layer_.GetOutputStride() + rank_;
    for (int64_t column = 0; column < kEmbeddingWidth; ++column)
      row[column] = std::max(embedding[column] + style[column], 0.F);
    row[kEmbeddingWidth] = 1;
    embedding_layer_.PackRow(row, index, packed_rows);
  }
  embedding_layer_.MultiplyRows(packed_rows, code_count, embedding_outputs);
}

PairedConditioner::Terms PairedConditioner::GetTerms(const float* buffer, int64_t code_count,
                                                     int64_t code_index) const {
  const float* shift = buffer + code_index * code_layer_.GetOutputStride();
  const float* offset = buffer + code_count * code_layer_.GetOutputStride() +
                        code_index * embedding_layer_.GetOutputStride();
  return {.shift = shift,
          .offset = offset,
          .gain = offset + kHiddenWidth,
          .deviation = offset + kHiddenWidth + rank_,
          .mean_scale = shift[rank_ + kEmbeddingWidth],
          .noise_scale = shift[rank_ + kEmbeddingWidth + 1]};
}

}  // namespace slideaug
