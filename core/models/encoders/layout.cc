#include "core/models/encoders/layout.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace slideaug {
namespace {

// Appends a block with those units that exist in `weights`. Returns false, and appends nothing, if
// no unit of `main_branch` exists.
bool TryAppendBlock(const StateDict& weights, std::vector<ConvUnit> main_branch,
                    const ConvUnit& shortcut, ResidualLayout& layout) {
  const auto is_missing = [&](const ConvUnit& unit) {
    return !weights.HasTensor(unit.conv_name + ".weight");
  };
  std::erase_if(main_branch, is_missing);
  if (main_branch.empty()) return false;
  const int stride = std::ranges::max(main_branch, {}, &ConvUnit::stride).stride;
  layout.blocks.push_back(
      {main_branch, is_missing(shortcut) ? std::nullopt : std::optional(shortcut), stride});
  return true;
}

}  // namespace

ResidualLayout InferResNetLayout(const StateDict& weights) {
  ResidualLayout layout{.stem = {"conv1", "bn1", 2}, .has_stem_pooling = true};
  for (int stage_index = 1; stage_index <= 4; ++stage_index) {
    for (int block_index = 0;; ++block_index) {
      const std::string prefix = absl::StrCat("layer", stage_index, ".", block_index, ".");
      const int stride = stage_index > 1 && block_index == 0 ? 2 : 1;
      const bool is_bottleneck = weights.HasTensor(prefix + "conv3.weight");
      if (!TryAppendBlock(weights,
                          {{prefix + "conv1", prefix + "bn1", is_bottleneck ? 1 : stride},
                           {prefix + "conv2", prefix + "bn2", is_bottleneck ? stride : 1},
                           {prefix + "conv3", prefix + "bn3"}},
                          {prefix + "downsample.0", prefix + "downsample.1", stride}, layout))
        break;
    }
  }
  return layout;
}

ResidualLayout InferRegNetLayout(const StateDict& weights) {
  const auto make_unit = [](const std::string& name, int stride = 1) {
    return ConvUnit{name + ".conv", name + ".bn", stride};
  };
  ResidualLayout layout{.stem = make_unit("stem", 2)};
  for (int stage_index = 1; stage_index <= 4; ++stage_index) {
    for (int block_index = 1;; ++block_index) {
      const std::string prefix = absl::StrCat("s", stage_index, ".b", block_index, ".");
      const int stride = block_index == 1 ? 2 : 1;
      if (!TryAppendBlock(weights,
                          {make_unit(prefix + "conv1"), make_unit(prefix + "conv2", stride),
                           make_unit(prefix + "conv3")},
                          make_unit(prefix + "downsample", stride), layout))
        break;
    }
  }
  return layout;
}

ResidualLayout InferMobileNetV2Layout(const StateDict& weights) {
  ResidualLayout layout{.stem = {"conv_stem", "bn1", 2},
                        .has_inverted_residuals = true,
                        .head = {{"conv_head", "bn2"}}};
  TryAppendBlock(
      weights, {{"blocks.0.0.conv_dw", "blocks.0.0.bn1"}, {"blocks.0.0.conv_pw", "blocks.0.0.bn2"}},
      /*shortcut=*/{}, layout);
  for (int stage_index = 1; const int stride : {2, 2, 2, 1, 2, 1}) {
    for (int block_index = 0;; ++block_index) {
      const std::string prefix = absl::StrCat("blocks.", stage_index, ".", block_index, ".");
      if (!TryAppendBlock(weights,
                          {{prefix + "conv_pw", prefix + "bn1"},
                           {prefix + "conv_dw", prefix + "bn2", block_index == 0 ? stride : 1},
                           {prefix + "conv_pwl", prefix + "bn3"}},
                          /*shortcut=*/{}, layout))
        break;
    }
    ++stage_index;
  }
  return layout;
}

}  // namespace slideaug
