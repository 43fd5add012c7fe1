#include "core/models/diffusion/unet.h"

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/silu.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/status.h"
#include "core/ops/layers.h"
#include "core/ops/noise.h"

namespace slideaug {
namespace {

constexpr int64_t kBaseWidth = 256;
constexpr int64_t kEmbeddingWidth = 4 * kBaseWidth;
constexpr int64_t kNormGroupCount = 32;

// Returns sqrt(alpha_bar), which scales a noisy row at `timestep` to unit variance.
double GetUnitVarianceScale(int timestep) { return 1 / std::hypot(1.0, GetSigma(timestep)); }

}  // namespace

// Creates layers from the weights that `get_weight` provides.
class UNet::Builder {
 public:
  Builder(const WeightProvider& get_weight, std::optional<Placement> placement)
      : get_weight_(get_weight), placement_(placement) {}

  at::Tensor LoadParameter(const std::string& name, at::IntArrayRef shape) const {
    const at::Tensor tensor = get_weight_(name, shape);
    return placement_ ? tensor.to(placement_->dtype).to(placement_->device) : tensor;
  }

  Layer MakeLinear(const std::string& name, int64_t input_width, int64_t output_width) const {
    const at::Tensor weight = get_weight_(name + ".weight", {output_width, input_width});
    const std::shared_ptr<const Dense> dense = placement_
                                                   ? MakeDense(weight, Epilogue::kBias, *placement_)
                                                   : MakeTrainableDense(weight, Epilogue::kBias);
    return [dense, bias = LoadParameter(name + ".bias", {output_width})](const at::Tensor& input) {
      return (*dense)(input, bias);
    };
  }

  // Group normalisation, then SiLU if `use_silu` is true, then a linear layer.
  Layer MakeNormalizedLinear(const std::string& name, int64_t input_width, int64_t output_width,
                             bool use_silu) const {
    return [=, gain = LoadParameter(name + ".gain", {input_width}),
            shift = LoadParameter(name + ".shift", {input_width}),
            linear = MakeLinear(name, input_width, output_width)](const at::Tensor& input) {
      const at::Tensor groups = at::layer_norm(input.view({input.size(0), kNormGroupCount, -1}),
                                               {input_width / kNormGroupCount});
      const at::Tensor normalized = at::addcmul(shift, groups.flatten(1), gain);
      return linear(use_silu ? at::silu(normalized) : normalized);
    };
  }

  Block MakeLinearBlock(const std::string& name, int64_t input_width, int64_t output_width) const {
    return [linear = MakeLinear(name, input_width, output_width)](
               const at::Tensor& input, const at::Tensor& /*embedding*/) { return linear(input); };
  }

  Block MakeResidualBlock(const std::string& name, int64_t input_width, int64_t output_width,
                          bool has_attention = true) const {
    const Layer first_layer =
        MakeNormalizedLinear(name + ".first", input_width, output_width, /*use_silu=*/true);
    const Layer time_layer = MakeLinear(name + ".time", kEmbeddingWidth, output_width);
    const Layer second_layer =
        MakeNormalizedLinear(name + ".second", output_width, output_width, /*use_silu=*/true);
    const Layer shortcut = input_width == output_width
                               ? Layer(std::identity())
                               : MakeLinear(name + ".skip", input_width, output_width);
    Layer attention_value;
    Layer attention_output;
    if (has_attention) {
      attention_value =
          MakeNormalizedLinear(name + ".value", output_width, output_width, /*use_silu=*/false);
      attention_output = MakeLinear(name + ".project", output_width, output_width);
    }
    return [=](const at::Tensor& input, const at::Tensor& embedding) {
      const at::Tensor hidden =
          shortcut(input) + second_layer(first_layer(input) + time_layer(embedding));
      return has_attention ? hidden + attention_output(attention_value(hidden)) : hidden;
    };
  }

 private:
  const WeightProvider& get_weight_;
  std::optional<Placement> placement_;
};

UNet::UNet(int64_t width, int64_t view_count, const WeightProvider& get_weight,
           std::optional<Placement> placement) {
  const Builder builder(get_weight, placement);
  time_input_layer_ = builder.MakeLinear("time.0", kBaseWidth, kEmbeddingWidth);
  time_output_layer_ = builder.MakeLinear("time.2", kEmbeddingWidth, kEmbeddingWidth);
  // An unconditional model has a single row, initialised to zero.
  view_embeddings_ =
      builder.LoadParameter("views", {std::max<int64_t>(view_count, 1), kEmbeddingWidth});
  frequencies_ = (at::arange(kBaseWidth / 2, at::kFloat) * (-std::log(1e4) / (kBaseWidth / 2.0)))
                     .exp()
                     .to(view_embeddings_.device());

  // Each level has two residual blocks in the down path and three in the up path. The linear blocks
  // between levels replace the downsampling and upsampling convolutions.
  constexpr int64_t kMaxWidth = 4 * kBaseWidth;
  const auto get_down_name = [&] { return absl::StrCat("down.", down_blocks_.size()); };
  std::vector<int64_t> skip_widths = {kBaseWidth};
  down_blocks_.push_back(builder.MakeLinearBlock(get_down_name(), width, kBaseWidth));
  for (const int64_t level_width : {kBaseWidth, 2 * kBaseWidth, kMaxWidth}) {
    for (int i = 0; i < 2; ++i) {
      down_blocks_.push_back(
          builder.MakeResidualBlock(get_down_name(), skip_widths.back(), level_width));
      skip_widths.push_back(level_width);
    }
    if (level_width < kMaxWidth) {
      down_blocks_.push_back(builder.MakeLinearBlock(get_down_name(), level_width, level_width));
      skip_widths.push_back(level_width);
    }
  }

  middle_blocks_ = {
      builder.MakeResidualBlock("middle.0", kMaxWidth, kMaxWidth),
      builder.MakeResidualBlock("middle.1", kMaxWidth, kMaxWidth, /*has_attention=*/false)};

  const auto get_up_name = [&] { return absl::StrCat("up.", up_blocks_.size()); };
  int64_t previous_width = kMaxWidth;
  for (const int64_t level_width : {kMaxWidth, 2 * kBaseWidth, kBaseWidth}) {
    for (int i = 0; i < 3; ++i) {
      const int64_t input_width = std::exchange(previous_width, level_width) + skip_widths.back();
      up_blocks_.push_back(
          {.block = builder.MakeResidualBlock(get_up_name(), input_width, level_width),
           .has_skip_connection = true});
      skip_widths.pop_back();
    }
    if (level_width > kBaseWidth) {
      up_blocks_.push_back(
          {.block = builder.MakeLinearBlock(get_up_name(), level_width, level_width),
           .has_skip_connection = false});
    }
  }
  output_layer_ = builder.MakeNormalizedLinear("out", kBaseWidth, width, /*use_silu=*/true);
}

UNet::UNet(const TensorMap& weights, std::optional<Placement> placement)
    : UNet(
          weights.at("out.bias").numel(), weights.at("views").size(0),
          [&](const std::string& name, at::IntArrayRef /*shape*/) { return weights.at(name); },
          placement) {}

TensorMap UNet::InitializeWeights(int64_t width, int64_t view_count,
                                  const at::Generator& generator) {
  TensorMap weights;
  const auto initialize_weight = [&](const std::string& name, at::IntArrayRef shape) {
    if (name.ends_with(".gain")) return weights[name] = at::ones(shape);
    // The last layer of each residual branch and the output layer are initialised to zero.
    const bool is_last_layer =
        name.ends_with("second.weight") || name.ends_with("project.weight") || name == "out.weight";
    if (is_last_layer || !name.ends_with(".weight")) return weights[name] = at::zeros(shape);
    return weights[name] = at::randn(shape, generator) / std::sqrt(3 * shape[1]);
  };
  // The constructor requests every weight once.
  const UNet network(width, view_count, initialize_weight, std::nullopt);
  return weights;
}

absl::Status UNet::ValidateWeights(const TensorMap& weights, int64_t width, int64_t view_count) {
  absl::Status status;
  const auto validate_weight = [&](const std::string& name, at::IntArrayRef shape) {
    status.Update(ValidateTensorShape(weights, name, shape));
    return at::empty({0});
  };
  // The constructor requests every weight once.
  const UNet network(width, view_count, validate_weight, std::nullopt);
  return status;
}

at::Tensor UNet::ComputeEmbedding(const at::Tensor& timesteps,
                                  const at::Tensor& view_indices) const {
  const at::Tensor angles = timesteps.unsqueeze(1) * frequencies_;
  const at::Tensor sinusoids =
      at::cat({angles.cos(), angles.sin()}, 1).to(view_embeddings_.scalar_type());
  return at::silu(time_output_layer_(at::silu(time_input_layer_(sinusoids))) +
                  view_embeddings_.index_select(0, view_indices));
}

at::Tensor UNet::operator()(at::Tensor input, const at::Tensor& embedding) const {
  at::Tensor hidden = std::move(input);
  std::vector<at::Tensor> skip_connections;
  skip_connections.reserve(down_blocks_.size());
  for (const Block& block : down_blocks_) {
    hidden = block(hidden, embedding);
    skip_connections.push_back(hidden);
  }
  for (const Block& block : middle_blocks_) hidden = block(hidden, embedding);
  for (const auto& [block, has_skip_connection] : up_blocks_) {
    if (has_skip_connection) {
      hidden = at::cat({hidden, skip_connections.back()}, 1);
      skip_connections.pop_back();
    }
    hidden = block(hidden, embedding);
  }
  return output_layer_(hidden);
}

absl::StatusOr<SamplingFunctionFactory> LoadUNetSampler(const ModelFile& file,
                                                        Placement placement) {
  ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ToTensors(file.tensors));
  ABSL_ASSIGN_OR_RETURN(const std::vector<View> views, ReadModelViews(file));
  ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, "mean", {-1}));
  const int64_t width = tensors.at("mean").numel();
  ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, "scale", {width}));
  const TensorMap weights = ExtractByPrefix(tensors, "unet.");
  ABSL_RETURN_IF_ERROR(UNet::ValidateWeights(weights, width, std::ssize(views)));
  const auto network = std::make_shared<const UNet>(weights, placement);

  return [network, placement](Schedule schedule, int view_index) -> SamplingFunction {
    std::vector<int> timesteps = schedule.GetTimesteps();
    const at::Tensor device_timesteps = at::tensor(timesteps).to(at::kLong).to(placement.device);
    const at::Tensor view_indices = at::full({1}, view_index, device_timesteps.options());
    // The round trip through the host is synchronous, so that any stream can read the result.
    const at::Tensor embeddings =
        network->ComputeEmbedding(device_timesteps, view_indices).cpu().to(placement.device);
    timesteps.push_back(0);
    return [network, embeddings, timesteps, dtype = placement.dtype](
               const at::Tensor& standardized_rows, const RowRandomInputs& random_inputs) {
      const at::Tensor noisy_rows =
          standardized_rows.add(GenerateRowNoise(random_inputs.counters, standardized_rows.size(1)),
                                GetSigma(timesteps[0]));
      for (int64_t i = 0; i + 1 < std::ssize(timesteps); ++i) {
        const at::Tensor predicted_noise =
            (*network)((noisy_rows * GetUnitVarianceScale(timesteps[i])).to(dtype),
                       embeddings.narrow(0, i, 1));
        noisy_rows.add_(predicted_noise, GetSigma(timesteps[i + 1]) - GetSigma(timesteps[i]));
      }
      return noisy_rows * GetUnitVarianceScale(0) - standardized_rows;
    };
  };
}

}  // namespace slideaug
