#include "core/models/histaug/host_pass.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/base/arithmetic.h"
#include "core/ops/row_host.h"
#include "core/runtime/aten.h"
#include "core/runtime/tensors.h"

namespace slideaug::histaug {
namespace {

constexpr int64_t kBlockRowCount = RowLayer::kBlockRowCount;
constexpr int64_t kHeadsPerGroup = FewKeyAttention::kHeadsPerGroup;

// Appends zeros to the first dimension, up to a multiple of `multiple`.
at::Tensor PadRows(const at::Tensor& tensor, int64_t multiple) {
  std::vector<int64_t> padding(2 * tensor.dim());
  padding.back() = DivideRoundingUp(tensor.size(0), multiple) * multiple - tensor.size(0);
  return at::constant_pad_nd(tensor, padding);
}

// Reorders the first dimension from consecutive heads to the layout of FewKeyAttention.
at::Tensor InterleaveHeads(const at::Tensor& tensor, int64_t head_count) {
  return PadRows(tensor.unflatten(0, {head_count, -1}), kHeadsPerGroup)
      .unflatten(0, {-1, kHeadsPerGroup})
      .transpose(1, 2)
      .flatten(0, 2);
}

}  // namespace

HostPass::Layer::Layer(const LinearWeights& weights, Placement placement)
    : output_width_(weights.bias.numel()),
      product_(MakeRowLayer(PadRows(weights.weight, TokenRows::kWidthMultiple), placement)),
      bias_(ToVector(PadRows(weights.bias, TokenRows::kWidthMultiple))) {}

void HostPass::Layer::PackRows(const TokenRows& input, float* packed_rows) const {
  for (int64_t index = 0; index < input.row_count; ++index)
    product_.PackRow(input.values + index * input.stride, index, packed_rows);
}

TokenRows HostPass::Layer::MultiplyRows(const float* packed_rows, int64_t row_count,
                                        float* output) const {
  product_.MultiplyRows(packed_rows, row_count, output);
  return {output, bias_.data(), row_count, output_width_, product_.GetOutputStride()};
}

struct HostPass::Scratch {
  float* row;
  float* residual_stream;
  float* products;
  float* packed_rows;
  float* packed_transforms;
  // Those of every block for one code, or those of one block for every code of a group.
  float* packed_keys;
  float* packed_head_rows;
  float* head_products;
};

HostPass::HostPass(const Weights& weights, Standardization standardization, Placement placement)
    : token_count_(weights.token_count),
      token_width_(weights.token_width),
      token_stride_(RowLayer::PadWidth(token_width_)),
      rows_per_group_(DivideRoundingUp(kBlockRowCount, token_count_)),
      attention_{.group_count = DivideRoundingUp(weights.head_count, kHeadsPerGroup),
                 .head_width = token_width_ / weights.head_count,
                 .key_count = std::ssize(weights.embeddings),
                 .epsilon = kNormEpsilon},
      standardization_(std::move(standardization)),
      input_scale_(ToVector(weights.input_scale)),
      input_shift_(ToVector(weights.input_shift)),
      positions_(ToVector(weights.positions)),
      zero_bias_(token_stride_),
      head_(weights.head, placement) {
  for (const auto& [table, expand, project] : weights.embeddings) {
    embeddings_.push_back(table.defined() ? Embedding{.table = ToVector(table)}
                                          : Embedding{.expand_weight = ToVector(expand.weight),
                                                      .expand_bias = ToVector(expand.bias),
                                                      .project = Layer(project, {})});
  }
  const auto interleave = [&](const at::Tensor& tensor) {
    return InterleaveHeads(tensor, weights.head_count);
  };
  int64_t max_width = 2 * attention_.GetWidth();
  for (const Weights::Block& block : weights.blocks) {
    const auto& [query, key, value, output, expand, project, query_gain, query_shift] = block;
    const LinearWeights key_value{at::cat({interleave(key.weight), interleave(value.weight)}),
                                  at::cat({interleave(key.bias), interleave(value.bias)})};
    blocks_.push_back(
        {.query = Layer({interleave(query.weight), interleave(query.bias)}, placement),
         .key_value = Layer(key_value, placement),
         .attention_output = Layer({interleave(output.weight.t()).t(), output.bias}, placement),
         .expand = Layer(expand, placement),
         .project = Layer(project, placement),
         .query_gain = ToVector(query_gain),
         .query_shift = ToVector(query_shift)});
    max_width = std::max(
        {max_width, expand.bias.numel(), blocks_.back().project.product().GetPackedRowSize()});
  }
  for (const Embedding& embedding : embeddings_) {
    if (embedding.project)
      max_width = std::max(max_width, embedding.project->product().GetPackedRowSize());
  }
  max_token_stride_ = RowLayer::PadWidth(max_width);
}

HostPass::Scratch HostPass::AllocateScratch() const {
  const int64_t token_count = rows_per_group_ * std::max(token_count_, attention_.key_count);
  const RowLayer& head = head_.product();
  const std::array sizes = {
      std::max(head.GetOutputStride(), max_token_stride_),
      token_count * token_stride_,
      token_count * max_token_stride_,
      token_count * max_token_stride_,
      token_count * max_token_stride_,
      std::max<int64_t>(rows_per_group_, std::ssize(blocks_)) * attention_.GetPackedKeysSize(),
      kBlockRowCount * head.GetPackedRowSize(),
      kBlockRowCount * head.GetOutputStride()};
  float* next = GetThreadScratch(std::reduce(sizes.begin(), sizes.end()));
  return std::apply([&](auto... size) { return Scratch{std::exchange(next, next + size)...}; },
                    sizes);
}

TokenRows HostPass::NormalizeStream(int64_t token_count, const Scratch& scratch) const {
  const TokenRows tokens{scratch.products, zero_bias_.data(), token_count, token_width_,
                         token_stride_};
  std::fill_n(tokens.values, token_count * token_stride_, 0.F);
  AccumulateAndNormalizeRows(tokens, scratch.residual_stream, kNormEpsilon);
  return tokens;
}

void HostPass::StandardizeRow(const RowBlock& rows, int64_t offset, float* output) const {
  StandardizeHostRows(rows.Slice(offset, 1), standardization_.mean.const_data_ptr<float>(),
                      standardization_.inverse_scale.const_data_ptr<float>(), output);
}

void HostPass::EmbedCodes(std::span<const float> codes, const Scratch& scratch) const {
  const int64_t transform_count = attention_.key_count;
  const int64_t code_count = std::ssize(codes) / (2 * transform_count);
  std::fill_n(scratch.residual_stream, code_count * transform_count * token_stride_, 0.F);
  for (int64_t transform_index = 0; transform_index < transform_count; ++transform_index) {
    const auto& [table, expand_weight, expand_bias, project] = embeddings_[transform_index];
    const auto get_code = [&](int64_t code_index, int64_t offset) {
      return codes[2 * transform_count * code_index + offset + transform_index];
    };
    TokenRows projected{};
    if (project) {
      for (int64_t code_index = 0; code_index < code_count; ++code_index) {
        for (size_t column = 0; column < expand_bias.size(); ++column) {
          const float hidden =
              get_code(code_index, 0) * expand_weight[column] + expand_bias[column];
          scratch.row[column] = hidden / (1 + std::exp(-hidden));
        }
        project->product().PackRow(scratch.row, code_index, scratch.packed_rows);
      }
      projected = project->MultiplyRows(scratch.packed_rows, code_count, scratch.products);
    }
    for (int64_t code_index = 0; code_index < code_count; ++code_index) {
      const float* embedded =
          project ? projected.values + code_index * projected.stride
                  : &table[static_cast<int64_t>(get_code(code_index, 0)) * token_width_];
      const float* bias = project ? projected.bias : zero_bias_.data();
      const float* position =
          &positions_[static_cast<int64_t>(get_code(code_index, transform_count)) * token_width_];
      float* token = scratch.residual_stream +
                     (code_index * transform_count + transform_index) * token_stride_;
      for (int64_t column = 0; column < token_width_; ++column)
        token[column] = embedded[column] + bias[column] + position[column];
    }
  }
  // All blocks pack this input alike.
  blocks_[0].key_value.PackRows(NormalizeStream(code_count * transform_count, scratch),
                                scratch.packed_transforms);
}

void HostPass::PackKeys(const Block& block, int64_t code_count, float* packed_keys,
                        const Scratch& scratch) const {
  TokenRows keys = block.key_value.MultiplyRows(
      scratch.packed_transforms, code_count * attention_.key_count, scratch.products);
  keys.row_count = attention_.key_count;
  for (int64_t code_index = 0; code_index < code_count; ++code_index) {
    attention_.PackKeys(keys, packed_keys + code_index * attention_.GetPackedKeysSize());
    keys.values += keys.row_count * keys.stride;
  }
}

TokenRows HostPass::LoadTokens(const RowBlock& rows, const Scratch& scratch) const {
  float* token = scratch.residual_stream;
  for (int64_t offset = 0; offset < rows.row_count; ++offset) {
    float* row = scratch.row;
    StandardizeRow(rows, offset, row);
    for (int64_t column = 0; column < rows.width; ++column)
      row[column] = row[column] * input_scale_[column] + input_shift_[column];
    for (int64_t index = 0; index < token_count_; ++index) {
      const float mean = std::reduce(row, row + token_width_) / static_cast<float>(token_width_);
      std::transform(row, row + token_width_, token, [&](float value) { return value - mean; });
      std::fill(token + token_width_, token + token_stride_, 0.F);
      row += token_width_;
      token += token_stride_;
    }
  }
  return NormalizeStream(rows.row_count * token_count_, scratch);
}

TokenRows HostPass::RunBlocks(const RowBlock& rows, std::span<const float> row_codes,
                              const Scratch& scratch) const {
  if (!row_codes.empty()) EmbedCodes(row_codes, scratch);
  TokenRows tokens = LoadTokens(rows, scratch);
  const auto multiply_packed_tokens = [&](const Layer& layer) {
    tokens = layer.MultiplyRows(scratch.packed_rows, tokens.row_count, scratch.products);
  };
  const auto apply_layer = [&](const Layer& layer) {
    layer.PackRows(tokens, scratch.packed_rows);
    multiply_packed_tokens(layer);
  };
  const int64_t code_count = row_codes.empty() ? 1 : rows.row_count;
  const int64_t keys_size = attention_.GetPackedKeysSize();
  float* packed_keys = scratch.packed_keys;
  for (const Block& block : blocks_) {
    block.query.PackRows(tokens, scratch.packed_rows);
    if (!row_codes.empty()) PackKeys(block, code_count, packed_keys, scratch);
    multiply_packed_tokens(block.query);
    TokenRows queries = tokens;
    queries.row_count /= code_count;
    for (int64_t code_index = 0; code_index < code_count; ++code_index) {
      attention_.AttendRows(queries, block.query_gain.data(), block.query_shift.data(),
                            packed_keys + code_index * keys_size);
      queries.values += queries.row_count * queries.stride;
    }
    if (row_codes.empty()) packed_keys += keys_size;
    apply_layer(block.attention_output);
    AccumulateAndNormalizeRows(tokens, scratch.residual_stream, kNormEpsilon);

    apply_layer(block.expand);
    ApplyGeluToRows(tokens);
    apply_layer(block.project);
    AccumulateAndNormalizeRows(tokens, scratch.residual_stream, kNormEpsilon);
  }
  return tokens;
}

void HostPass::StoreRows(const RowBlock& rows, float strength, const Scratch& scratch) const {
  const TokenRows output =
      head_.MultiplyRows(scratch.packed_head_rows, rows.row_count, scratch.head_products);
  for (int64_t offset = 0; offset < rows.row_count; ++offset) {
    const float* product = output.values + offset * output.stride;
    float* residual = scratch.row;
    StandardizeRow(rows, offset, residual);
    for (int64_t column = 0; column < rows.width; ++column)
      residual[column] = strength * (product[column] + output.bias[column] - residual[column]);
    AddHostResiduals(rows.Slice(offset, 1), standardization_.scale.const_data_ptr<float>(),
                     residual, 0);
  }
}

void HostPass::AugmentRows(const RowBlock& rows, std::span<const float> codes,
                           float strength) const {
  const Scratch scratch = AllocateScratch();
  const int64_t code_width = 2 * attention_.key_count;
  const bool has_shared_code = std::ssize(codes) == code_width;
  if (has_shared_code) {
    EmbedCodes(codes, scratch);
    for (int64_t index = 0; index < std::ssize(blocks_); ++index) {
      PackKeys(blocks_[index], 1, scratch.packed_keys + index * attention_.GetPackedKeysSize(),
               scratch);
    }
  }
  // The head has more weights than a cache holds, so it runs on several groups at once.
  for (int64_t block_start = 0; block_start < rows.row_count; block_start += kBlockRowCount) {
    const RowBlock block =
        rows.Slice(block_start, std::min(kBlockRowCount, rows.row_count - block_start));
    for (int64_t start = 0; start < block.row_count; start += rows_per_group_) {
      const int64_t count = std::min(rows_per_group_, block.row_count - start);
      const TokenRows tokens = RunBlocks(
          block.Slice(start, count),
          has_shared_code ? std::span<const float>()
                          : codes.subspan((block_start + start) * code_width, count * code_width),
          scratch);
      for (int64_t offset = 0; offset < count; ++offset) {
        for (int64_t index = 0; index < token_count_; ++index) {
          std::copy_n(tokens.values + (offset * token_count_ + index) * tokens.stride, token_width_,
                      scratch.row + index * token_width_);
        }
        head_.product().PackRow(scratch.row, start + offset, scratch.packed_head_rows);
      }
    }
    StoreRows(block, strength, scratch);
  }
}

}  // namespace slideaug::histaug
