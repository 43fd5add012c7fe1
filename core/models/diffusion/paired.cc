#include "core/models/diffusion/paired.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/embedding.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/models/diffusion/denoiser.h"
#include "core/models/diffusion/paired_device_pass.h"
#include "core/models/diffusion/paired_host_pass.h"
#include "core/ops/noise.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

// Requires the tensor `styles` to have a valid shape.
int64_t GetStyleCount(const ModelFile& file) {
  return file.tensors.at(absl::StrCat(PairedNetwork::kTensorPrefix, "styles")).shape[0] - 1;
}

absl::Status ValidateModelTensors(const TensorMap& tensors, int64_t code_width) {
  const std::string styles_name = absl::StrCat(PairedNetwork::kTensorPrefix, "styles");
  ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, "mean", {-1}));
  ABSL_RETURN_IF_ERROR(
      ValidateTensorShape(tensors, styles_name, {-1, PairedNetwork::kEmbeddingWidth}));
  const int64_t width = tensors.at("mean").numel();
  const int64_t style_count = std::max<int64_t>(1, tensors.at(styles_name).size(0) - 1);
  ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, "scale", {width}));
  TensorMap references = PairedNetwork::InitializeWeights({width, code_width, style_count},
                                                          at::detail::createCPUGenerator(0));
  references["output"] = references.at("input.weight").t();
  references["view_scales"] = at::empty({code_width, 2});
  for (const auto& [name, reference] : AddNamePrefix(references, PairedNetwork::kTensorPrefix)) {
    ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, name, reference.sizes()));
  }
  return absl::OkStatus();
}

absl::StatusOr<ViewEncoder> ReadViewEncoder(const ModelFile& file) {
  ABSL_ASSIGN_OR_RETURN(std::vector<View> views, ReadModelViews(file));
  if (views.empty())
    return MakeInvalidArgumentError("metadata 'views' of a paired model must not be empty");
  return ViewEncoder(std::move(views));
}

absl::StatusOr<ViewInputs> LoadViewInputs(const ModelFile& file) {
  ABSL_ASSIGN_OR_RETURN(ViewEncoder encoder, ReadViewEncoder(file));
  return ViewInputs{std::move(encoder), GetStyleCount(file)};
}

absl::StatusOr<SamplingFunctionFactory> LoadSampler(const ModelFile& file, Placement placement) {
  ABSL_RETURN_IF_ERROR(file.ValidateKind(Denoiser::kKind, PairedNetwork::kArchitecture));
  ABSL_ASSIGN_OR_RETURN(const ViewEncoder encoder, ReadViewEncoder(file));
  ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ToTensors(file.tensors));
  ABSL_RETURN_IF_ERROR(ValidateModelTensors(tensors, encoder.code_width()));
  const TensorMap weights = ExtractByPrefix(tensors, PairedNetwork::kTensorPrefix);
  const auto make_dense = [&](const at::Tensor& weight, Epilogue epilogue, int group_index) {
    return MakeDense(weight, epilogue, placement.GetGroupPlacement(group_index));
  };
  const auto network = std::make_shared<const PairedNetwork>(weights, make_dense, placement);
  const std::shared_ptr<const Dense> output_layer =
      make_dense(weights.at("output"), Epilogue::kAccumulate, PairedNetwork::kOutputGroup);

  return [network, output_layer, placement, view_scales = weights.at("view_scales")](
             Schedule schedule, int /*view_index*/) -> SamplingFunction {
    // Computed on the host and copied synchronously, so that any stream can read the result.
    const at::Tensor code_scales =
        (view_scales * schedule.executed_step_count / schedule.total_step_count)
            .to(placement.device);
    return [network, output_layer, code_scales, dtype = placement.dtype](
               const at::Tensor& rows, const RowRandomInputs& random_inputs) {
      const auto [coordinates, axis_deviations, row_gain, tail_deviation] =
          network->PredictResidual(rows, random_inputs.view_codes);
      // Each row's factors of the mean and of the noise. Both are 0 for the original view.
      const std::vector<at::Tensor> scales = random_inputs.view_codes.mm(code_scales).chunk(2, 1);
      coordinates.mul_(scales[0]).addcmul_(
          axis_deviations.mul_(scales[1]),
          GenerateHashedRowNoise(random_inputs.counters, coordinates.size(1)));
      ScaleAndAddRowNoise(random_inputs.counters, row_gain * scales[0], tail_deviation * scales[1],
                          rows);
      return (*output_layer)(coordinates, rows.to(dtype)).to(at::kFloat);
    };
  };
}

class FusedPairedDenoiser final : public FusedDenoiser {
 public:
  FusedPairedDenoiser(const TensorMap& weights, const Standardization& standardization,
                      Placement placement)
      : conditioner_(weights), device_pass_(weights, standardization, placement) {
    if (placement.device.is_cpu())
      host_pass_ = std::make_unique<PairedHostPass>(weights, standardization, placement);
  }

  std::vector<float> ComputeBagConstants(const FusedRequest& /*request*/,
                                         std::span<const float> view_code) const override {
    std::vector<float> constants(conditioner_.GetBufferSize(1));
    conditioner_.ComputeTerms(view_code, constants.data());
    return constants;
  }

  void AugmentHostRows(const FusedRequest& request, const RowBlock& rows,
                       std::span<const float> view_codes) const override {
    host_pass_->AugmentRows(conditioner_, request, rows, view_codes);
  }

  void AugmentDeviceRows(const FusedRequest& request, const RowBlock& rows,
                         DeviceExecutor& executor) const override {
    device_pass_.AugmentRows(conditioner_.GetTerms(request.bag_constants.data(), 1, 0), request,
                             rows, executor);
  }

 private:
  PairedConditioner conditioner_;
  PairedDevicePass device_pass_;
  std::unique_ptr<PairedHostPass> host_pass_;
};

std::unique_ptr<const FusedDenoiser> LoadFusedDenoiser(const ModelFile& file,
                                                       const Standardization& standardization,
                                                       Placement placement) {
  if (placement.device.is_cpu() && placement.dtype != at::kFloat) return nullptr;
  TensorMap tensors;
  for (const auto& [name, array] : file.tensors) tensors[name] = ToTensor(array);
  return std::make_unique<FusedPairedDenoiser>(
      ExtractByPrefix(tensors, PairedNetwork::kTensorPrefix), standardization, placement);
}

}  // namespace

TensorMap PairedNetwork::InitializeWeights(Dimensions dimensions, const at::Generator& generator) {
  const auto [width, code_width, style_count] = dimensions;
  const int64_t rank = std::min(width, kMaxRank);
  const auto sample_weight = [&](int64_t output_width, int64_t input_width) {
    return at::randn({output_width, input_width}, generator) / std::sqrt(input_width);
  };
  TensorMap weights = {
      {"styles", at::zeros({1 + style_count, kEmbeddingWidth})},
      {"embedding.weight", at::randn({kEmbeddingWidth, code_width}, generator) * 0.5},
      {"input.weight", at::zeros({rank, width})},
      {"expand.weight", sample_weight(kHiddenWidth, rank)},
      {"project.weight", at::zeros({rank, kHiddenWidth})}};
  const auto add_linear = [&](const std::string& name, const at::Tensor& weight) {
    weights[name + ".weight"] = weight;
    weights[name + ".bias"] = at::zeros({weight.size(0)});
  };
  add_linear("shift", at::zeros({rank, code_width}));
  add_linear("offset", sample_weight(kHiddenWidth, kEmbeddingWidth));
  add_linear("gain", at::zeros({rank, kEmbeddingWidth}));
  add_linear("deviation", at::zeros({rank, kEmbeddingWidth}));
  add_linear("scalar", at::zeros({kScalarCount, kHiddenWidth}));
  return weights;
}

at::Tensor PairedNetwork::ConcatenateHiddenReaders(const TensorMap& weights) {
  return at::cat({weights.at("project.weight"), weights.at("scalar.weight")});
}

std::array<float, PairedNetwork::kScalarCount> PairedNetwork::GetScalarBiases(
    const TensorMap& weights) {
  const auto* biases = weights.at("scalar.bias").const_data_ptr<float>();
  return {biases[0], biases[1], biases[2] + 1};
}

PairedNetwork::PairedNetwork(const TensorMap& weights, const DenseFactory& make_dense,
                             Placement placement)
    : dtype_(placement.dtype),
      style_embeddings_(weights.at("styles").to(dtype_).to(placement.device)) {
  const auto make_accumulating = [&](const std::string& name, int group_index) {
    return make_dense(weights.at(name + ".weight"), Epilogue::kAccumulate, group_index);
  };
  const auto make_linear = [&](const std::string& name) {
    return Linear{make_dense(weights.at(name + ".weight"), Epilogue::kBias, kUnquantizedGroup),
                  weights.at(name + ".bias").to(dtype_).to(placement.device)};
  };
  embedding_layer_ = make_accumulating("embedding", kUnquantizedGroup);
  input_layer_ = make_accumulating("input", kInputGroup);
  expand_layer_ = make_accumulating("expand", kHiddenGroup);
  project_layer_ = make_accumulating("project", kHiddenGroup);
  shift_layer_ = make_linear("shift");
  offset_layer_ = make_linear("offset");
  gain_layer_ = make_linear("gain");
  deviation_layer_ = make_linear("deviation");
  scalar_layer_ = make_linear("scalar");
}

PairedNetwork::Prediction PairedNetwork::PredictResidual(const at::Tensor& standardized_rows,
                                                         const at::Tensor& view_codes) const {
  // The style column is an index, and not an input of the dense layers.
  const at::Tensor style_indices = view_codes.select(1, ViewEncoder::kStyleColumn).to(at::kLong);
  const at::Tensor codes = view_codes.to(dtype_, /*non_blocking=*/false, /*copy=*/true);
  codes.select(1, ViewEncoder::kStyleColumn).zero_();
  const at::Tensor embeddings =
      (*embedding_layer_)(codes, at::embedding(style_embeddings_, style_indices, /*padding_idx=*/0))
          .relu();

  const at::Tensor linear = (*input_layer_)(standardized_rows.to(dtype_), shift_layer_(codes));
  const at::Tensor hidden = (*expand_layer_)(linear, offset_layer_(embeddings)).relu_();
  const std::vector<at::Tensor> scalars = scalar_layer_(hidden).chunk(kScalarCount, 1);
  return {.coordinates =
              (*project_layer_)(hidden, at::addcmul(linear, linear, gain_layer_(embeddings))),
          .axis_deviations = deviation_layer_(embeddings).mul_(scalars[2] + 1),
          .row_gain = scalars[0],
          .tail_deviation = scalars[1]};
}

DenoiserArchitecture GetPairedArchitecture() {
  return {.load_sampler = LoadSampler,
          .int8_group_count = PairedNetwork::kInt8GroupCount,
          .load_view_inputs = LoadViewInputs,
          .load_fused = LoadFusedDenoiser};
}

}  // namespace slideaug
