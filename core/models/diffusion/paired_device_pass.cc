#include "core/models/diffusion/paired_device_pass.h"

#include <algorithm>
#include <utility>

#include "core/models/diffusion/paired.h"
#include "core/runtime/aten.h"
#include "core/runtime/device_executor.h"

namespace slideaug {
namespace {

constexpr int64_t kTermCount = 4;
constexpr int64_t kTermWidth = std::max(PairedNetwork::kMaxRank, PairedNetwork::kHiddenWidth);
// cuBLAS's fastest kernels require this multiple of every matrix dimension.
constexpr int64_t kDimensionMultiple = 8;

at::Tensor PlaceWeight(const at::Tensor& weight, Placement placement) {
  return weight.to(placement.dtype).contiguous().to(placement.device).t();
}

at::Tensor PadOutputs(const at::Tensor& weight) {
  return at::constant_pad_nd(weight, {0, 0, 0, -weight.size(0) & (kDimensionMultiple - 1)});
}

at::Tensor ApplyLayer(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      bool relu = false) {
  if (input.scalar_type() != at::kFloat)
    return relu ? at::_addmm_activation(bias, input, weight) : at::addmm(bias, input, weight);
  // With a fused bias, LibTorch uses TF32 whenever the process allows it, despite NoTF32Guard.
  const at::Tensor output = input.mm(weight).add_(bias);
  return relu ? output.relu_() : output;
}

}  // namespace

PairedDevicePass::PairedDevicePass(const TensorMap& weights, Standardization standardization,
                                   Placement placement)
    : placement_(placement),
      standardization_(std::move(standardization)),
      scalar_biases_(PairedNetwork::GetScalarBiases(weights)),
      input_weight_(PlaceWeight(weights.at("input.weight"), placement)),
      expand_weight_(PlaceWeight(weights.at("expand.weight"), placement)),
      project_weight_(
          PlaceWeight(PadOutputs(PairedNetwork::ConcatenateHiddenReaders(weights)), placement)),
      output_weight_(PlaceWeight(weights.at("output"), placement)) {
  FoldStandardization(weights.at("input.weight"));
}

void PairedDevicePass::FoldStandardization(const at::Tensor& input_weight) {
  constexpr double kMaxRelativeError = 0.005;
  const auto round = [&](const at::Tensor& values) {
    return values.to(placement_.dtype).to(at::kDouble);
  };
  const at::Tensor scale = standardization_.scale.cpu();
  const at::Tensor mean = standardization_.mean.cpu().to(at::kDouble);
  const at::Tensor weight = round(input_weight * standardization_.inverse_scale.cpu());
  const at::Tensor bias = -weight.mv(mean);
  // Features of an extreme scale make the weights overflow or underflow. A mean far from zero makes
  // the bias so large that its rounding error hides the differences between rows.
  const double epsilon = placement_.dtype == at::kFloat  ? 0x1p-20
                         : placement_.dtype == at::kHalf ? 0x1p-11
                                                         : 0x1p-8;
  const at::Tensor expected = input_weight * (scale > 0);
  const at::Tensor error = (weight * scale - expected).norm() + epsilon * round(bias).norm();
  if (!(error.item<double>() <= kMaxRelativeError * expected.norm().item<double>())) return;
  folded_weight_ = PlaceWeight(weight, placement_);
  folded_bias_ = bias.to(at::kFloat);
}

at::Tensor PairedDevicePass::UploadTerms(const PairedConditioner::Terms& terms, bool is_folded,
                                         DeviceExecutor& executor) const {
  const int64_t rank = input_weight_.size(1);
  std::array<float, kTermCount * kTermWidth> values{};
  std::copy_n(terms.shift, rank, values.begin());
  if (is_folded) {
    std::transform(terms.shift, terms.shift + rank, folded_bias_.const_data_ptr<float>(),
                   values.begin(), std::plus());
  }
  std::copy_n(terms.offset, PairedNetwork::kHiddenWidth, &values[kTermWidth]);
  std::copy_n(terms.gain, rank, &values[2 * kTermWidth]);
  std::copy_n(terms.deviation, rank, &values[3 * kTermWidth]);
  return executor.CopyToDevice(
      executor.AllocateStagingTensor({kTermCount, kTermWidth}, placement_.dtype)
          .copy_(at::from_blob(values.data(), {kTermCount, kTermWidth}, at::kFloat)));
}

void PairedDevicePass::AugmentRows(const PairedConditioner::Terms& terms,
                                   const FusedRequest& request, const RowBlock& rows,
                                   DeviceExecutor& executor) const {
  const int64_t rank = input_weight_.size(1);
  const bool is_folded = folded_weight_.defined() && ToScalarType(rows.dtype) == placement_.dtype;
  const at::Tensor device_terms = UploadTerms(terms, is_folded, executor);
  const auto get_term = [&](int64_t term_index, int64_t width) {
    return device_terms.as_strided({width}, {1}, term_index * kTermWidth);
  };

  const at::Tensor linear = [&] {
    if (is_folded) return ApplyLayer(WrapInputRows(rows), folded_weight_, get_term(0, rank));
    const at::Tensor standardized_rows =
        at::empty({rows.row_count, rows.width}, input_weight_.options());
    StandardizeRows(rows, standardization_, standardized_rows);
    return ApplyLayer(standardized_rows, input_weight_, get_term(0, rank));
  }();
  const at::Tensor projected =
      ApplyLayer(linear, expand_weight_, get_term(1, PairedNetwork::kHiddenWidth), /*relu=*/true)
          .mm(project_weight_);

  at::Tensor indices;
  if (!rows.indices.empty()) {
    indices = executor.AllocateStagingTensor({rows.row_count}, at::kLong);
    std::ranges::copy(rows.indices, indices.data_ptr<int64_t>());
    indices = executor.CopyToDevice(indices);
  }
  const at::Tensor tail_bytes =
      at::empty({rows.row_count, sizeof(PairedTail)}, linear.options().dtype(at::kByte));
  auto* tails = static_cast<PairedTail*>(tail_bytes.data_ptr());
  LaunchRowKernel(placement_.device, rows.row_count,
                  {.linear = ToMatrixView(linear),
                   .projected = ToMatrixView(projected),
                   .gain = ToMatrixView(get_term(2, rank)),
                   .deviation = ToMatrixView(get_term(3, rank)),
                   .row_gain_bias = scalar_biases_[0],
                   .tail_deviation_bias = scalar_biases_[1],
                   .deviation_factor_bias = scalar_biases_[2],
                   .mean_scale = request.strength * terms.mean_scale,
                   .noise_scale = request.strength * terms.noise_scale,
                   .random_key = request.random_key,
                   .first_index = rows.first_index,
                   .indices = indices.defined() ? indices.const_data_ptr<int64_t>() : nullptr,
                   .tails = tails,
                   .rank = static_cast<int>(rank)});
  AddResiduals(rows, standardization_, linear.mm(output_weight_), tails);
}

}  // namespace slideaug
