#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/models/encoders/state_dict.h"

// The structure of timm's convolutional networks, shared by inference and training: a stem, blocks,
// an optional head convolution and global average pooling. The weights determine the sizes.

namespace slideaug {

// A convolution followed by batch normalisation.
struct ConvUnit {
  std::string conv_name;
  std::string norm_name;
  int stride = 1;
};

struct ResidualLayout {
  struct Block {
    std::vector<ConvUnit> main_branch;
    std::optional<ConvUnit> shortcut;
    int stride = 1;
  };

  ConvUnit stem;
  bool has_stem_pooling = false;
  std::vector<Block> blocks;
  // MobileNetV2 blocks use ReLU6, have no final activation, and add their input only if it has the
  // shape of their output.
  bool has_inverted_residuals = false;
  std::optional<ConvUnit> head;
};

ResidualLayout InferResNetLayout(const StateDict& weights);
ResidualLayout InferRegNetLayout(const StateDict& weights);
ResidualLayout InferMobileNetV2Layout(const StateDict& weights);

}  // namespace slideaug
