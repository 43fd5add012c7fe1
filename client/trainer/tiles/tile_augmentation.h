#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "client/trainer/experiment/augmentation_spec.h"
#include "client/trainer/report/study_description.h"
#include "client/trainer/tiles/commands.h"
#include "core/api/requests.h"
#include "core/api/view.h"
#include "core/base/files.h"
#include "core/base/rgb_image.h"
#include "core/base/status.h"

namespace slideaug::trainer {

// Returns the view of a method of `tiles`, which is "none", "default" or the text of a view.
absl::StatusOr<View> GetTileMethodView(const AugmentationSpec& spec);

// Applies one augmentation method to tiles by calling the server. The method "none" needs no
// server. Thread-safe.
class TileAugmentation {
 public:
  static absl::StatusOr<TileAugmentation> Create(const AugmentationSpec& spec,
                                                 const TilesArgs& args,
                                                 const std::optional<Client>& client);

  // Replaces a random subset of `images` with their augmented versions.
  absl::Status AugmentImages(std::span<RgbImage> images, uint64_t random_key) const;

  // Applies only the stain normalization steps that have probability 1. They are part of the
  // classifier's preprocessing, so tiles that are not augmented need them too.
  absl::Status NormalizeImages(std::span<RgbImage> images) const;

  MethodDescription DescribeMethod(const std::string& method_name) const;

  // The number of augmented views over which the prediction for a validation or test tile is
  // averaged. At 0, the prediction is that of the unaugmented tile.
  int test_view_count() const { return test_view_count_; }

  // Identifies everything that affects the results other than the text of the spec.
  const std::string& digest() const { return digest_; }
  // Part of ClassifierInputs::v1_signature.
  const std::string& v1_signature() const { return v1_signature_; }

 private:
  absl::Status ParseSettings(const AugmentationSpec& spec, const TilesArgs& args);
  // Replaces each of `images` with the server's result.
  absl::Status RenderImages(std::span<RgbImage* const> images, const TileOptions& options) const;

  std::optional<Client> client_;
  TileOptions request_options_;
  View normalization_view_;
  double probability_ = 1;  // Of augmenting a tile; the "share" setting.
  int test_view_count_ = 0;
  std::vector<Path> style_paths_;
  v1::ModelInfo style_model_;  // Only for a view with a style step.
  std::string digest_;
  std::string v1_signature_;
};

}  // namespace slideaug::trainer
