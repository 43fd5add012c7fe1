// Inference for vision transformers under timm's tensor names, with the options that pathology
// foundation models use: layer scale, register tokens and a gated MLP.

#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/upsample_bicubic2d.h>
#include <ATen/ops/upsample_bilinear2d.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/models/encoders/heads.h"
#include "core/models/encoders/networks.h"
#include "core/ops/layers.h"

namespace slideaug {
namespace {

using Layer = std::function<at::Tensor(const at::Tensor&)>;

// QuickGELU is x * sigmoid(kQuickGeluScale * x).
constexpr double kQuickGeluScale = 1.702;

// The int8 layer groups.
constexpr int kUnquantizedGroup = -1;
constexpr int kMlpOutputGroup = 0;
constexpr int kQkvGroup = 1;
constexpr int kMlpInputGroup = 2;
constexpr int kAttentionOutputGroup = 3;

// The weights do not determine the head count. This default matches timm's standard models, UNI,
// Virchow and H-optimus.
int64_t GetDefaultHeadCount(int64_t width) {
  TORCH_CHECK(width % 64 == 0, "cannot infer the attention head count for width ", width,
              "; set num_heads under model_args in config.json");
  return width == 1280 || width == 1408 ? 16 : width / 64;
}

// Interpolates (1, C, S, S) position embeddings to `grid_size` as the model's own code does.
at::Tensor ResizePositionGrid(at::Tensor grid, int64_t grid_size, const EncoderSource& source) {
  const bool is_conch15 = source.output == EncoderOutput::kConch15Pooling;
  if (is_conch15 || source.output == EncoderOutput::kConchPooling) {
    // The CONCH models first fit a checkpoint to the grid that their classes declare.
    const int64_t declared_size = is_conch15 ? 14 : 28;
    grid = at::upsample_bilinear2d(grid, {declared_size, declared_size}, /*align_corners=*/false);
  }
  if (grid.size(2) == grid_size) return grid;
  if (is_conch15) {
    // DINO's code adds 0.1 to the size and passes a scale factor, which shifts the sampled points.
    const double scale = (static_cast<double>(grid_size) + 0.1) / static_cast<double>(grid.size(2));
    return at::upsample_bicubic2d(grid, {grid_size, grid_size}, /*align_corners=*/false, scale,
                                  scale);
  }
  return source.transformer.antialiases_positions
             ? at::_upsample_bicubic2d_aa(grid, {grid_size, grid_size}, /*align_corners=*/false)
             : at::upsample_bicubic2d(grid, {grid_size, grid_size}, /*align_corners=*/false);
}

struct LinearWeights {
  at::Tensor weight, bias;
};

LinearWeights ReadLinear(StateDict& weights, const std::string& name) {
  const at::Tensor weight = weights.ReadTensor(name + ".weight");
  return {weight, weights.HasTensor(name + ".bias") ? weights.ReadTensor(name + ".bias")
                                                    : at::zeros({weight.size(0)}, at::kFloat)};
}

// Reads the layer `packed_name`, or concatenates the outputs of the layers `part_names`.
LinearWeights ReadPackedLinear(StateDict& weights, const std::string& prefix,
                               const char* packed_name,
                               std::initializer_list<const char*> part_names) {
  if (!weights.HasTensor(absl::StrCat(prefix, *part_names.begin(), ".weight")))
    return ReadLinear(weights, prefix + packed_name);
  std::vector<at::Tensor> part_weights, part_biases;
  for (const char* part_name : part_names) {
    const LinearWeights part = ReadLinear(weights, prefix + part_name);
    part_weights.push_back(part.weight);
    part_biases.push_back(part.bias);
  }
  return {at::cat(part_weights), at::cat(part_biases)};
}

// Folds the tensor `layer_scale_name`, if it exists, into the layer.
LinearWeights ReadScaledLinear(StateDict& weights, const std::string& name,
                               const std::string& layer_scale_name) {
  LinearWeights linear = ReadLinear(weights, name);
  if (!weights.HasTensor(layer_scale_name)) return linear;
  const at::Tensor layer_scale = weights.ReadTensor(layer_scale_name);
  return {linear.weight * layer_scale.unsqueeze(1), linear.bias * layer_scale};
}

class VisionTransformer {
 public:
  VisionTransformer(StateDict& weights, const EncoderSource& source, EncoderOutput output,
                    Placement placement)
      : placement_(placement), spec_(source.transformer), output_(output) {
    const LinearWeights patch = ReadLinear(weights, "patch_embed.proj");
    width_ = patch.weight.size(0);
    patch_size_ = patch.weight.size(2);
    head_count_ = spec_.head_count > 0 ? spec_.head_count : GetDefaultHeadCount(width_);
    TORCH_CHECK(width_ % head_count_ == 0, "the width must be a multiple of the head count ",
                head_count_, "; got ", width_);
    TORCH_CHECK(source.input.input_size % patch_size_ == 0,
                "the input size must be a multiple of the patch size ", patch_size_, "; got ",
                source.input.input_size);
    patch_embedding_ =
        MakeLinear(kUnquantizedGroup, {patch.weight.permute({0, 2, 3, 1}).flatten(1), patch.bias});
    LoadTokenEmbeddings(weights, source);
    // timm's models with this layer have an epsilon and an activation that their files do not
    // state.
    input_norm_ =
        source.is_transformers_model ? LoadLayerNorm(weights, "norm_pre") : std::identity();
    for (int i = 0; weights.HasTensor(absl::StrCat("blocks.", i, ".norm1.weight")); ++i)
      blocks_.push_back(LoadBlock(weights, absl::StrCat("blocks.", i, ".")));
    final_norm_ = LoadLayerNorm(weights, "norm");
    pooled_norm_ = LoadLayerNorm(weights, "fc_norm");
  }

  at::Tensor operator()(const at::Tensor& pixels) const {
    const int64_t batch_size = pixels.size(0);
    const int64_t grid_size = pixels.size(1) / patch_size_;
    const at::Tensor patches =
        pixels.view({batch_size, grid_size, patch_size_, grid_size, patch_size_ * 3})
            .transpose(2, 3)
            .reshape({batch_size * grid_size * grid_size, -1});
    at::Tensor tokens =
        at::cat({prefix_tokens_.expand({batch_size, -1, -1}),
                 patch_embedding_(patches).view({batch_size, -1, width_}) + position_embeddings_},
                1)
            .flatten(0, 1);
    tokens = input_norm_(tokens);
    const bool pools_patches = output_ == EncoderOutput::kPatchMean ||
                               output_ == EncoderOutput::kClassTokenAndPatchMean ||
                               IsAttentionalPooling(output_);
    for (const Block& block : blocks_) {
      const at::Tensor qkv = block.qkv(block.attention_norm(tokens))
                                 .view({batch_size, -1, 3, head_count_, width_ / head_count_})
                                 .permute({2, 0, 3, 1, 4});
      at::Tensor query = qkv[0];
      // The last block computes only the class token if that is the only one that is pooled.
      if (!pools_patches && &block == &blocks_.back()) {
        query = query.narrow(2, 0, 1);
        tokens = tokens.view({batch_size, -1, width_}).select(1, 0).contiguous();
      }
      const at::Tensor attention = at::scaled_dot_product_attention(query, qkv[1], qkv[2]);
      tokens.add_(block.attention_output(attention.transpose(1, 2).reshape(tokens.sizes())));
      at::Tensor hidden = block.mlp_input(block.mlp_norm(tokens));
      if (block.is_gated) {
        const std::vector<at::Tensor> gate_and_value = hidden.chunk(2, 1);
        hidden = at::silu(gate_and_value[0]).mul_(gate_and_value[1]);
      } else if (spec_.activation == TransformerSpec::Activation::kQuickGelu) {
        hidden = (hidden * kQuickGeluScale).sigmoid_().mul_(hidden);
      } else if (!ApproximatesGelu()) {
        at::gelu_(hidden);
      }
      tokens.add_(block.mlp_output(hidden));
    }
    at::Tensor output_tokens = final_norm_(tokens).view({batch_size, -1, width_});
    if (IsAttentionalPooling(output_)) return output_tokens;
    const at::Tensor class_token = output_tokens.select(1, 0);
    if (!pools_patches) return pooled_norm_(class_token);
    const at::Tensor patch_mean = output_tokens.slice(1, prefix_tokens_.size(1)).mean(1);
    if (output_ == EncoderOutput::kClassTokenAndPatchMean)
      return at::cat({class_token, patch_mean}, 1);
    return pooled_norm_(patch_mean);
  }

 private:
  struct Block {
    Layer attention_norm, qkv, attention_output, mlp_norm, mlp_input, mlp_output;
    bool is_gated = false;
  };

  // The fused epilogue uses the tanh approximation, whose error would dominate only in fp32.
  bool ApproximatesGelu() const { return placement_.dtype != at::kFloat || placement_.int8; }

  at::Tensor ToPlacement(const at::Tensor& tensor) const {
    return tensor.to(placement_.dtype).contiguous().to(placement_.device);
  }

  Layer MakeLinear(int group_index, const LinearWeights& linear,
                   Epilogue epilogue = Epilogue::kBias) const {
    const std::shared_ptr<const Dense> dense =
        MakeDense(linear.weight, epilogue, placement_.GetGroupPlacement(group_index));
    return [dense, bias = ToPlacement(linear.bias)](const at::Tensor& input) {
      return (*dense)(input.contiguous(), bias);
    };
  }

  // Returns the identity if the layer does not exist.
  Layer LoadLayerNorm(StateDict& weights, const std::string& name) const {
    if (!weights.HasTensor(name + ".weight")) return std::identity();
    return [weight = ToPlacement(weights.ReadTensor(name + ".weight")),
            bias = ToPlacement(weights.ReadTensor(name + ".bias")),
            epsilon = spec_.layer_norm_epsilon](const at::Tensor& input) {
      return at::layer_norm(input, weight.sizes(), weight, bias, epsilon);
    };
  }

  // `pos_embed` has one row per patch. Before them it may have a row for the class token, or one
  // for each prefix token: the class token and the register tokens.
  void LoadTokenEmbeddings(StateDict& weights, const EncoderSource& source) {
    const auto read_tokens = [&](const char* name) {
      return weights.ReadTensor(name).reshape({1, -1, width_});
    };
    at::Tensor prefix_tokens = read_tokens("cls_token");
    if (weights.HasTensor("reg_token"))
      prefix_tokens = at::cat({prefix_tokens, read_tokens("reg_token")}, 1);
    const at::Tensor positions = read_tokens("pos_embed");
    const auto trained_grid_size = static_cast<int64_t>(std::sqrt(positions.size(1)));
    const int64_t prefix_row_count = positions.size(1) - trained_grid_size * trained_grid_size;
    TORCH_CHECK(prefix_row_count <= 1 || prefix_row_count == prefix_tokens.size(1),
                "tensor 'pos_embed' must cover a square grid of patches and 0, 1 or ",
                prefix_tokens.size(1), " prefix tokens; got ", positions.size(1), " positions");
    prefix_tokens =
        prefix_tokens + at::constant_pad_nd(positions.slice(1, 0, prefix_row_count),
                                            {0, 0, 0, prefix_tokens.size(1) - prefix_row_count});
    prefix_tokens_ = ToPlacement(prefix_tokens);
    at::Tensor position_grid = positions.slice(1, prefix_row_count)
                                   .view({1, trained_grid_size, trained_grid_size, -1})
                                   .permute({0, 3, 1, 2});
    position_grid =
        ResizePositionGrid(position_grid, source.input.input_size / patch_size_, source);
    position_embeddings_ = ToPlacement(position_grid.permute({0, 2, 3, 1}).flatten(1, 2));
  }

  Block LoadBlock(StateDict& weights, const std::string& prefix) const {
    const LinearWeights mlp_input =
        ReadPackedLinear(weights, prefix + "mlp.", "fc1", {"gate_proj", "up_proj"});
    const LinearWeights mlp_output =
        ReadScaledLinear(weights, prefix + "mlp.fc2", prefix + "ls2.gamma");
    const bool is_gated = mlp_input.weight.size(0) == 2 * mlp_output.weight.size(1);
    const bool fuses_gelu =
        !is_gated && spec_.activation == TransformerSpec::Activation::kGelu && ApproximatesGelu();
    return {.attention_norm = LoadLayerNorm(weights, prefix + "norm1"),
            .qkv = MakeLinear(kQkvGroup, ReadPackedLinear(weights, prefix + "attn.", "qkv",
                                                          {"q_proj", "k_proj", "v_proj"})),
            .attention_output =
                MakeLinear(kAttentionOutputGroup,
                           ReadScaledLinear(weights, prefix + "attn.proj", prefix + "ls1.gamma")),
            .mlp_norm = LoadLayerNorm(weights, prefix + "norm2"),
            .mlp_input = MakeLinear(kMlpInputGroup, mlp_input,
                                    fuses_gelu ? Epilogue::kBiasGelu : Epilogue::kBias),
            .mlp_output = MakeLinear(kMlpOutputGroup, mlp_output),
            .is_gated = is_gated};
  }

  Placement placement_;
  TransformerSpec spec_;
  EncoderOutput output_;
  int64_t width_ = 0;
  int64_t patch_size_ = 0;
  int64_t head_count_ = 0;
  at::Tensor prefix_tokens_, position_embeddings_;
  Layer patch_embedding_, input_norm_, final_norm_, pooled_norm_;
  std::vector<Block> blocks_;
};

}  // namespace

absl::StatusOr<EncoderNetwork> MakeVisionTransformer(StateDict& weights,
                                                     const EncoderSource& source,
                                                     Placement placement) {
  const EncoderOutput output = source.output.value_or(
      weights.HasTensor("fc_norm.weight") ? EncoderOutput::kPatchMean : EncoderOutput::kClassToken);
  ABSL_ASSIGN_OR_RETURN(EncoderHead head, LoadEncoderHead(weights, output, placement.device));
  return [transformer = VisionTransformer(weights, source, output, placement),
          head = std::move(head)](const at::Tensor& pixels) { return head(transformer(pixels)); };
}

}  // namespace slideaug
