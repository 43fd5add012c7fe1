#include "core/models/diffusion/correction.h"

#include <cmath>
#include <numbers>

#include "core/base/status.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

// The conditioning is a cosine series in log(sigma), over a range that covers all timesteps.
constexpr int64_t kTimeTermCount = 8;
constexpr int64_t kViewTermCount = 3;  // Each view adds a shorter series.
constexpr double kMinLogSigma = -3.3;
constexpr double kLogSigmaRange = 8.5;

std::string GetExpandWeightName(int block_index) {
  return absl::StrCat("block", block_index, ".expand");
}

std::string GetProjectWeightName(int block_index) {
  return absl::StrCat("block", block_index, ".project");
}

int CountBlocks(const TensorMap& weights) {
  int block_count = 0;
  while (weights.contains(GetExpandWeightName(block_count))) ++block_count;
  return block_count;
}

// The conditioning vector contains the input gain, the output gain, and the biases of the input
// layer, the blocks and the output layer, in that order.
int64_t GetConditioningWidth(int64_t axis_count, int64_t hidden_width, int block_count) {
  return 3 * axis_count + (block_count + 1) * hidden_width;
}

}  // namespace

TensorMap Correction::InitializeWeights(int64_t axis_count, int64_t hidden_width, int block_count,
                                        int64_t view_count, const at::Generator& generator) {
  const auto sample_weight = [&](int64_t input_width) {
    return at::randn({hidden_width, input_width}, generator) / std::sqrt(3 * input_width);
  };
  const int64_t conditioning_width = GetConditioningWidth(axis_count, hidden_width, block_count);
  TensorMap weights = {{"input", sample_weight(axis_count)},
                       {"output", at::zeros({axis_count, hidden_width})},
                       {"time", at::zeros({kTimeTermCount, conditioning_width})}};
  for (int block_index = 0; block_index < block_count; ++block_index) {
    weights[GetExpandWeightName(block_index)] = sample_weight(hidden_width);
    weights[GetProjectWeightName(block_index)] = sample_weight(hidden_width);
  }
  if (view_count > 0)
    weights["views"] = at::zeros({view_count, kViewTermCount, conditioning_width});
  return weights;
}

absl::Status Correction::ValidateWeights(const TensorMap& weights, int64_t view_count) {
  ABSL_RETURN_IF_ERROR(ValidateTensorShape(weights, "input", {-1, -1}));
  const int64_t hidden_width = weights.at("input").size(0);
  const int64_t axis_count = GetAxisCount(weights);
  const int block_count = CountBlocks(weights);
  for (int block_index = 0; block_index < block_count; ++block_index) {
    ABSL_RETURN_IF_ERROR(ValidateTensorShape(weights, GetExpandWeightName(block_index),
                                             {hidden_width, hidden_width}));
    ABSL_RETURN_IF_ERROR(ValidateTensorShape(weights, GetProjectWeightName(block_index),
                                             {hidden_width, hidden_width}));
  }
  ABSL_RETURN_IF_ERROR(ValidateTensorShape(weights, "output", {axis_count, hidden_width}));
  const int64_t conditioning_width = GetConditioningWidth(axis_count, hidden_width, block_count);
  if (view_count > 0 || weights.contains("views")) {
    ABSL_RETURN_IF_ERROR(
        ValidateTensorShape(weights, "views", {view_count, kViewTermCount, conditioning_width}));
  }
  return ValidateTensorShape(weights, "time", {kTimeTermCount, conditioning_width});
}

Correction::Correction(const TensorMap& weights, const DenseFactory& make_dense)
    : time_coefficients_(weights.at("time")),
      view_coefficients_(weights.contains("views") ? weights.at("views") : at::Tensor()),
      input_layer_(make_dense(weights.at("input"), Epilogue::kBias)),
      output_layer_(make_dense(weights.at("output"), Epilogue::kBias)) {
  const int block_count = CountBlocks(weights);
  for (int block_index = 0; block_index < block_count; ++block_index) {
    blocks_.push_back(
        {make_dense(weights.at(GetExpandWeightName(block_index)), Epilogue::kBiasGelu),
         make_dense(weights.at(GetProjectWeightName(block_index)), Epilogue::kAccumulate)});
  }
  conditioning_split_sizes_.assign(2, GetAxisCount(weights));
  conditioning_split_sizes_.insert(conditioning_split_sizes_.end(), blocks_.size() + 1,
                                   weights.at("input").size(0));
  conditioning_split_sizes_.push_back(GetAxisCount(weights));
}

Correction::Conditioning Correction::ComputeConditioning(const at::Tensor& sigma,
                                                         const at::Tensor& view_indices) const {
  const at::Tensor phase = (sigma.log() - kMinLogSigma) * (std::numbers::pi / kLogSigmaRange);
  const at::Tensor time_terms =
      (phase.unsqueeze(-1) * at::arange(kTimeTermCount, sigma.options())).cos();
  at::Tensor conditioning = time_terms.matmul(time_coefficients_);
  if (view_coefficients_.defined()) {
    const at::Tensor one_hot_views = view_indices.unsqueeze(-1) ==
                                     at::arange(view_coefficients_.size(0), view_indices.options());
    const at::Tensor view_terms =
        one_hot_views.unsqueeze(-1) * time_terms.narrow(-1, 0, kViewTermCount).unsqueeze(-2);
    conditioning = conditioning + view_terms.flatten(-2).matmul(view_coefficients_.flatten(0, 1));
  }
  const std::vector<at::Tensor> splits =
      conditioning.split_with_sizes(conditioning_split_sizes_, -1);
  return {.input_gain = splits[0] + 1,
          .output_gain = splits[1] + 1,
          .biases = {splits.begin() + 2, splits.end()}};
}

at::Tensor Correction::operator()(const at::Tensor& input,
                                  const std::vector<at::Tensor>& biases) const {
  auto bias = biases.begin();
  at::Tensor hidden = (*input_layer_)(input, *bias++);
  for (const auto& [expand, project] : blocks_)
    hidden = (*project)((*expand)(hidden, *bias++), hidden);
  return (*output_layer_)(hidden, *bias);
}

}  // namespace slideaug
