#include "core/models/style/conditioning.h"

#include <ATen/ops/var_mean.h>

#include <cmath>

#include "core/base/status.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

constexpr double kVarianceEpsilon = 1e-5;
// Bounds the scale that is applied to the nearly constant features of a uniform tile.
constexpr double kStudentVarianceEpsilon = 1e-3;
constexpr double kEmbeddingEpsilon = 0.05;
constexpr int64_t kHiddenWidth = 192;

struct LinearSpec {
  std::string name;
  int64_t input_width;
  int64_t output_width;
};

// The last input of each MLP encodes the upscale factor.
std::vector<LinearSpec> GetLinearSpecs(ConditionerShape shape) {
  return {
      {"estimate.0", 2 * shape.feature_channel_count + 1, kHiddenWidth},
      {"estimate.1", kHiddenWidth, 2 * shape.style_channel_count},
      {"modulate.0", 4 * shape.style_channel_count + 1, kHiddenWidth},
      {"modulate.1", kHiddenWidth, kHiddenWidth},
      {"modulate.2", kHiddenWidth, 2 * shape.feature_channel_count * shape.decoder_layer_count}};
}

at::Tensor RunMlp(const TensorMap& weights, std::string_view name, int layer_count,
                  at::Tensor input) {
  at::Tensor hidden = std::move(input);
  for (int i = 0; i < layer_count; ++i) {
    const std::string layer_name = absl::StrCat(name, ".", i);
    const auto layer = MakeTrainableDense(weights.at(layer_name + ".weight"), Epilogue::kBias);
    hidden = (*layer)(i == 0 ? hidden : at::gelu(hidden), weights.at(layer_name + ".bias"));
  }
  return hidden;
}

struct MeanAndStddev {
  at::Tensor mean;
  at::Tensor stddev;
};

MeanAndStddev SplitStatistics(const at::Tensor& statistics) {
  const std::vector<at::Tensor> halves = statistics.chunk(2, -1);
  return {halves[0], halves[1]};
}

}  // namespace

at::Tensor ComputeFeatureStatistics(const at::Tensor& mean, const at::Tensor& variance) {
  return at::cat({mean, (variance + kVarianceEpsilon).sqrt()}, 1);
}

at::Tensor ComputeFeatureStatistics(const at::Tensor& features) {
  const auto [variance, mean] = at::var_mean(features, {2, 3}, /*unbiased=*/true);
  return ComputeFeatureStatistics(mean, variance);
}

Modulation ComputeAdaInModulation(const at::Tensor& content_statistics,
                                  const at::Tensor& style_statistics, const at::Tensor& alpha) {
  const MeanAndStddev source = SplitStatistics(content_statistics);
  const MeanAndStddev target = SplitStatistics(content_statistics.lerp(style_statistics, alpha));
  const at::Tensor scale = target.stddev / source.stddev;
  return {scale, at::addcmul(target.mean, source.mean, scale, -1)};
}

at::Tensor EmbedStatistics(const TensorMap& conditioner, const at::Tensor& statistics) {
  return (statistics / conditioner.at("unit") + kEmbeddingEpsilon).log();
}

StudentConditioning ComputeStudentConditioning(const TensorMap& conditioner,
                                               const at::Tensor& content_statistics,
                                               const at::Tensor& style_statistics,
                                               const at::Tensor& alpha, double upscale_factor) {
  const MeanAndStddev content = SplitStatistics(content_statistics);
  const at::Tensor stddev = (content.stddev.square() + kStudentVarianceEpsilon).sqrt();
  const at::Tensor upscale_encoding =
      at::full(alpha.sizes(), 2 - std::log2(upscale_factor), alpha.options());
  const at::Tensor teacher_content_embedding =
      RunMlp(conditioner, "estimate", /*layer_count=*/2,
             at::cat({content.mean, stddev.log(), upscale_encoding}, 1));
  // The inverse of EmbedStatistics.
  const at::Tensor teacher_content_statistics =
      (teacher_content_embedding.clamp(std::log(kEmbeddingEpsilon), 4).exp() - kEmbeddingEpsilon) *
      conditioner.at("unit");
  const at::Tensor target_embedding =
      EmbedStatistics(conditioner, teacher_content_statistics.lerp(style_statistics, alpha));
  const at::Tensor output =
      RunMlp(conditioner, "modulate", /*layer_count=*/3,
             at::cat({target_embedding, teacher_content_embedding, upscale_encoding}, 1));

  // (scale or shift, decoder layer, N, C)
  const at::Tensor parameters =
      output.view({output.size(0), 2, -1, stddev.size(1)}).permute({1, 2, 0, 3}).contiguous();
  const std::vector<at::Tensor> scales = (parameters[0] + 1).unbind();
  const std::vector<at::Tensor> shifts = parameters[1].unbind();
  StudentConditioning conditioning{.teacher_content_embedding = teacher_content_embedding};
  // The first modulation also standardises the features, as AdaIN does.
  const at::Tensor first_scale = scales[0] / stddev;
  conditioning.modulations.push_back(
      {first_scale, at::addcmul(shifts[0], content.mean, first_scale, -1)});
  for (size_t i = 1; i < scales.size(); ++i)
    conditioning.modulations.push_back({scales[i], shifts[i]});
  return conditioning;
}

TensorMap InitializeConditioner(ConditionerShape shape, const at::Generator& generator) {
  TensorMap weights;
  for (const auto& [name, input_width, output_width] : GetLinearSpecs(shape)) {
    weights[name + ".weight"] =
        at::randn({output_width, input_width}, generator) / std::sqrt(3 * input_width);
    weights[name + ".bias"] = at::zeros({output_width});
  }
  weights["modulate.2.weight"] *= 0.1;  // Training starts close to the identity modulation.
  return weights;
}

TensorMap ComputeConditionerConstants(const at::Tensor& style_statistics) {
  const at::Tensor average_statistics = style_statistics.mean(0);
  // An inactive channel has a mean of zero, but every standard deviation is positive.
  const at::Tensor average_stddev = SplitStatistics(average_statistics).stddev;
  return {{"unit", average_statistics + 0.1 * average_stddev.repeat({2})}};
}

absl::Status ValidateConditioner(const TensorMap& conditioner, ConditionerShape shape) {
  for (const auto& [name, input_width, output_width] : GetLinearSpecs(shape)) {
    ABSL_RETURN_IF_ERROR(
        ValidateTensorShape(conditioner, name + ".weight", {output_width, input_width}));
    ABSL_RETURN_IF_ERROR(ValidateTensorShape(conditioner, name + ".bias", {output_width}));
  }
  return ValidateTensorShape(conditioner, "unit", {2 * shape.style_channel_count});
}

}  // namespace slideaug
