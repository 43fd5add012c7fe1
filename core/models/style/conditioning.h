#pragma once

#include <ATen/core/Generator.h>

#include <vector>

#include "core/ops/conv_net.h"
#include "core/runtime/tensors.h"

// Conditions a decoder on a style, in both training and serving. Statistics, of a style or of a
// tile's features, are float32 (N, 2C): the channel means, then the channel standard deviations.
// `alpha` is (N, 1).

namespace slideaug {

// `mean` and the unbiased `variance` are (N, C).
at::Tensor ComputeFeatureStatistics(const at::Tensor& mean, const at::Tensor& variance);
// `features` is an unpadded (N, C, H, W) tensor.
at::Tensor ComputeFeatureStatistics(const at::Tensor& features);

// Returns the AdaIN modulation, which maps features with `content_statistics` to features whose
// statistics are interpolated by `alpha` towards `style_statistics`.
Modulation ComputeAdaInModulation(const at::Tensor& content_statistics,
                                  const at::Tensor& style_statistics, const at::Tensor& alpha);

// A student replaces AdaIN with a conditioner of two small MLPs. The first estimates the teacher's
// content statistics from the student's. The estimate is interpolated with the style statistics as
// in AdaIN, so the effect of `alpha` is not learned. The second MLP maps the result to one
// modulation per decoder layer.
struct ConditionerShape {
  int64_t style_channel_count;
  int64_t feature_channel_count;
  int64_t decoder_layer_count;
};

struct StudentConditioning {
  std::vector<Modulation> modulations;
  // The estimate of EmbedStatistics for the teacher's content statistics.
  at::Tensor teacher_content_embedding;
};

// `upscale_factor` is the ratio of the teacher's working size to the student's.
StudentConditioning ComputeStudentConditioning(const TensorMap& conditioner,
                                               const at::Tensor& content_statistics,
                                               const at::Tensor& style_statistics,
                                               const at::Tensor& alpha, double upscale_factor);

// Maps the teacher's statistics to a logarithmic scale that suits an MLP's input.
at::Tensor EmbedStatistics(const TensorMap& conditioner, const at::Tensor& statistics);

// Returns the trainable weights.
TensorMap InitializeConditioner(ConditionerShape shape, const at::Generator& generator);
// Returns the fixed weights, computed once from the statistics of a sample of styles.
TensorMap ComputeConditionerConstants(const at::Tensor& style_statistics);

absl::Status ValidateConditioner(const TensorMap& conditioner, ConditionerShape shape);

}  // namespace slideaug
