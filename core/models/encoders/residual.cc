// Inference for ResNet and RegNetX: a stem, stages of residual blocks and global average pooling.

#include <ATen/ops/max_pool2d.h>

#include "core/models/encoders/layout.h"
#include "core/models/encoders/networks.h"
#include "core/ops/layers.h"

namespace slideaug {
namespace {

constexpr double kBatchNormEpsilon = 1e-5;

// Returns the convolution of `unit` with its batch normalisation folded in.
ConvWeights FoldBatchNorm(StateDict& weights, const ConvUnit& unit) {
  const auto read_norm_tensor = [&](const char* suffix) {
    return weights.ReadTensor(unit.norm_name + suffix);
  };
  const at::Tensor scale =
      read_norm_tensor(".weight") * (read_norm_tensor(".running_var") + kBatchNormEpsilon).rsqrt();
  return {weights.ReadTensor(unit.conv_name + ".weight") * scale.view({-1, 1, 1, 1}),
          read_norm_tensor(".bias") - read_norm_tensor(".running_mean") * scale};
}

class ResidualNetwork {
 public:
  ResidualNetwork(StateDict& weights, const ResidualLayout& layout, Placement placement)
      : has_stem_pooling_(layout.has_stem_pooling) {
    const ConvWeights stem = FoldBatchNorm(weights, layout.stem);
    int64_t channel_count = stem.weight.size(0);
    stem_ = MakeNhwcConv(stem, {.stride = layout.stem.stride}, placement);
    for (const auto& [main_branch, shortcut, stride] : layout.blocks) {
      Block& block = blocks_.emplace_back(Block{.stride = stride});
      if (shortcut) {
        ConvWeights conv = FoldBatchNorm(weights, *shortcut);
        conv.relu = false;
        block.shortcut = MakeNhwcConv(conv, {.stride = stride}, placement);
      }
      for (const ConvUnit& unit : main_branch) {
        const ConvWeights conv = FoldBatchNorm(weights, unit);
        const ConvOptions options{.stride = unit.stride,
                                  .group_count = channel_count / conv.weight.size(1),
                                  .accumulate = &unit == &main_branch.back()};
        block.main_branch.push_back(MakeNhwcConv(conv, options, placement));
        channel_count = conv.weight.size(0);
      }
    }
  }

  at::Tensor operator()(const at::Tensor& pixels) const {
    // On a CPU, the early layers run one image at a time, because only then do their large feature
    // maps fit in a core's cache. The later layers run on the whole batch, which amortises loading
    // their weights.
    constexpr int64_t kMinUnbatchedSide = 28;
    std::vector<at::Tensor> sub_batches = pixels.split(pixels.is_cpu() ? 1 : pixels.size(0));
    auto block = blocks_.begin();
    for (at::Tensor& maps : sub_batches) {
      maps = (*stem_)(maps, {});
      if (has_stem_pooling_) {
        maps =
            at::max_pool2d(maps.permute({0, 3, 1, 2}), 3, 2, 1).permute({0, 2, 3, 1}).contiguous();
      }
      for (block = blocks_.begin();
           block != blocks_.end() && maps.size(1) / block->stride >= kMinUnbatchedSide; ++block)
        maps = (*block)(maps);
    }
    at::Tensor batch_maps = at::cat(sub_batches).contiguous();
    for (; block != blocks_.end(); ++block) batch_maps = (*block)(batch_maps);
    return batch_maps.mean({1, 2}, /*keepdim=*/false, at::kFloat);
  }

 private:
  struct Block {
    std::vector<std::shared_ptr<const NhwcConv>> main_branch;
    std::shared_ptr<const NhwcConv> shortcut;  // Null for an identity shortcut.
    int stride = 1;

    // May overwrite `maps`.
    at::Tensor operator()(at::Tensor maps) const {
      const at::Tensor shortcut_output = shortcut ? (*shortcut)(maps, {}) : maps;
      for (const auto& conv : main_branch)
        maps = (*conv)(maps, conv == main_branch.back() ? shortcut_output : at::Tensor());
      return maps;
    }
  };

  bool has_stem_pooling_;
  std::shared_ptr<const NhwcConv> stem_;
  std::vector<Block> blocks_;
};

}  // namespace

EncoderNetwork MakeResNet(StateDict& weights, Placement placement) {
  return ResidualNetwork(weights, InferResNetLayout(weights), placement);
}

EncoderNetwork MakeRegNet(StateDict& weights, Placement placement) {
  return ResidualNetwork(weights, InferRegNetLayout(weights), placement);
}

}  // namespace slideaug
