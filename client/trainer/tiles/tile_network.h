#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/base/status.h"
#include "core/models/encoders/layout.h"
#include "core/runtime/tensors.h"

namespace slideaug::trainer {

// A trainable timm ResNet or MobileNetV2 with a new classification layer. The caller owns the
// weights that are trained, so concurrent trials can share one instance.
class TileNetwork {
 public:
  static constexpr std::string_view kKind = "tile-classifier";

  // `name` has the same format as the value of `slideaug extract --encoder`.
  static absl::StatusOr<TileNetwork> LoadPretrained(const std::string& name);

  // Returns the pretrained weights under timm's names, plus a randomly initialized layer "head".
  TensorMap InitializeWeights(int64_t class_count, uint64_t random_key) const;

  // Returns the logits of `images`, which is RGB (N, 3, H, W) with values in [0, 1]. If
  // `batch_norm_momentum` is set, batch normalization uses the batch's statistics and updates the
  // running statistics in `weights` with that momentum. Otherwise it uses the running statistics.
  at::Tensor RunForwardPass(const TensorMap& weights, const at::Tensor& images,
                            std::optional<double> batch_norm_momentum = {}) const;

  const std::string& architecture() const { return architecture_; }
  // The SHA-256 of the pretrained weights file.
  const std::string& digest() const { return digest_; }
  // Covers the input normalization of config.json.
  const std::string& config_digest() const { return config_digest_; }

 private:
  std::string architecture_;
  std::string digest_;
  std::string config_digest_;
  ResidualLayout layout_;
  TensorMap pretrained_weights_;
  at::Tensor input_mean_;
  at::Tensor input_stddev_;
};

}  // namespace slideaug::trainer
