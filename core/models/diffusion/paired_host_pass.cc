#include "core/models/diffusion/paired_host_pass.h"

#include <algorithm>
#include <utility>

#include "core/base/cpu_clones.h"
#include "core/models/diffusion/paired.h"
#include "core/ops/noise.h"
#include "core/ops/row_host.h"

namespace slideaug {
namespace {

constexpr int64_t kBlockRowCount = RowLayer::kBlockRowCount;
constexpr int64_t kHiddenWidth = PairedNetwork::kHiddenWidth;

SLIDEAUG_CPU_CLONES void AddShift(const float* __restrict shift, int64_t rank,
                                  float* __restrict linear) {
  for (int64_t column = 0; column < rank; ++column) linear[column] += shift[column];
}

SLIDEAUG_CPU_CLONES void ActivateHidden(const float* __restrict offset, float* __restrict hidden) {
  for (int64_t column = 0; column < kHiddenWidth; ++column) {
    const float value = hidden[column] + offset[column];
    hidden[column] = value > 0 ? value : 0;
  }
}

// `values` holds normal noise, and receives the coordinates.
SLIDEAUG_CPU_CLONES void SampleCoordinates(const PairedConditioner::Terms& terms,
                                           const float* linear, const float* projected,
                                           float mean_factor, float noise_factor, int64_t rank,
                                           float* __restrict values) {
  for (int64_t column = 0; column < rank; ++column) {
    values[column] = mean_factor * (linear[column] * terms.gain[column] + projected[column]) +
                     noise_factor * terms.deviation[column] * values[column];
  }
}

SLIDEAUG_CPU_CLONES void AddTail(PairedTail tail, const float* __restrict standardized_row,
                                 int width, float* __restrict residual) {
  for (int column = 0; column < width; ++column)
    residual[column] += tail.row_gain * standardized_row[column] + tail.noise.GetValue(column);
}

}  // namespace

struct PairedHostPass::Scratch {
  float* row;
  float* packed_rows;
  float* linear;
  // The outputs of the expanding and the projecting layer, and finally the residuals.
  float* products;
};

PairedHostPass::PairedHostPass(const TensorMap& weights, Standardization standardization,
                               Placement placement)
    : rank_(weights.at("output").size(1)),
      standardization_(std::move(standardization)),
      scalar_biases_(PairedNetwork::GetScalarBiases(weights)),
      input_layer_(MakeRowLayer(weights.at("input.weight"),
                                placement.GetGroupPlacement(PairedNetwork::kInputGroup))),
      expand_layer_(MakeRowLayer(weights.at("expand.weight"),
                                 placement.GetGroupPlacement(PairedNetwork::kHiddenGroup))),
      project_layer_(MakeRowLayer(PairedNetwork::ConcatenateHiddenReaders(weights),
                                  placement.GetGroupPlacement(PairedNetwork::kHiddenGroup))),
      output_layer_(MakeRowLayer(weights.at("output"),
                                 placement.GetGroupPlacement(PairedNetwork::kOutputGroup))) {}

void PairedHostPass::AugmentRows(const PairedConditioner& conditioner, const FusedRequest& request,
                                 const RowBlock& rows, std::span<const float> view_codes) const {
  // Exceeds the width of every layer's input and output, and of a packed row.
  const int64_t row_size = RowLayer::PadWidth(std::max(rows.width, kHiddenWidth) + 16);
  const int64_t block_size = kBlockRowCount * row_size;
  const int64_t linear_size = kBlockRowCount * input_layer_.GetOutputStride();
  float* memory = GetThreadScratch(row_size + 2 * block_size + linear_size +
                                   conditioner.GetBufferSize(kBlockRowCount));
  const Scratch scratch{.row = memory,
                        .packed_rows = memory + row_size,
                        .linear = memory + row_size + 2 * block_size,
                        .products = memory + row_size + block_size};
  float* term_buffer = scratch.linear + linear_size;

  std::array<PairedConditioner::Terms, kBlockRowCount> terms{};
  if (!request.has_draw_per_row())
    terms.fill(conditioner.GetTerms(request.bag_constants.data(), 1, 0));
  for (int64_t offset = 0; offset < rows.row_count; offset += kBlockRowCount) {
    const int64_t count = std::min(kBlockRowCount, rows.row_count - offset);
    if (request.has_draw_per_row()) {
      const int64_t code_width = conditioner.code_width();
      conditioner.ComputeTerms(view_codes.subspan(offset * code_width, count * code_width),
                               term_buffer);
      for (int64_t index = 0; index < count; ++index)
        terms[index] = conditioner.GetTerms(term_buffer, count, index);
    }
    const int64_t next_count = std::min(kBlockRowCount, rows.row_count - offset - count);
    AugmentBlock(request, rows.Slice(offset, count), rows.Slice(offset + count, next_count), terms,
                 scratch);
  }
}

void PairedHostPass::AugmentBlock(const FusedRequest& request, const RowBlock& block,
                                  const RowBlock& next_block,
                                  std::span<const PairedConditioner::Terms> terms,
                                  const Scratch& scratch) const {
  const auto [row, packed_rows, linear, products] = scratch;
  const int64_t count = block.row_count;
  const auto* mean = standardization_.mean.const_data_ptr<float>();
  const auto* scale = standardization_.scale.const_data_ptr<float>();
  const auto* inverse_scale = standardization_.inverse_scale.const_data_ptr<float>();

  for (int64_t index = 0; index < count; ++index) {
    StandardizeHostRows(block.Slice(index, 1), mean, inverse_scale, row);
    input_layer_.PackRow(row, index, packed_rows);
  }
  input_layer_.MultiplyRows(packed_rows, count, linear,
                            std::span(block.output, block.GetByteCount()));

  for (int64_t index = 0; index < count; ++index) {
    float* linear_row = linear + index * input_layer_.GetOutputStride();
    AddShift(terms[index].shift, rank_, linear_row);
    expand_layer_.PackRow(linear_row, index, packed_rows);
  }
  expand_layer_.MultiplyRows(packed_rows, count, products);

  for (int64_t index = 0; index < count; ++index) {
    float* hidden = products + index * expand_layer_.GetOutputStride();
    ActivateHidden(terms[index].offset, hidden);
    project_layer_.PackRow(hidden, index, packed_rows);
  }
  project_layer_.MultiplyRows(packed_rows, count, products);

  std::array<PairedTail, kBlockRowCount> tails{};
  for (int64_t index = 0; index < count; ++index) {
    const float* projected = products + index * project_layer_.GetOutputStride();
    const auto get_scalar = [&](int column) {
      return projected[rank_ + column] + scalar_biases_[column];
    };
    const float mean_scale = request.strength * terms[index].mean_scale;
    const float noise_scale = request.strength * terms[index].noise_scale;
    const int64_t row_index = block.GetRowIndex(index);
    GenerateHostRowNoise(request.random_key, row_index, rank_, row);
    SampleCoordinates(terms[index], linear + index * input_layer_.GetOutputStride(), projected,
                      mean_scale, noise_scale * get_scalar(2), rank_, row);
    output_layer_.PackRow(row, index, packed_rows);
    tails[index] = {
        mean_scale * get_scalar(0),
        TriangularNoise::Create(request.random_key, row_index, noise_scale * get_scalar(1))};
  }
  output_layer_.MultiplyRows(packed_rows, count, products,
                             std::span(next_block.input, next_block.GetByteCount()));

  // Standardising a row again is cheaper than keeping it in the cache.
  for (int64_t index = 0; index < count; ++index) {
    const RowBlock one_row = block.Slice(index, 1);
    float* residual = products + index * output_layer_.GetOutputStride();
    StandardizeHostRows(one_row, mean, inverse_scale, row);
    AddTail(tails[index], row, static_cast<int>(block.width), residual);
    AddHostResiduals(one_row, scale, residual, 0);
  }
}

}  // namespace slideaug
