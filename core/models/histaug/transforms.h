#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/api/view_step.h"
#include "core/io/weights/model_file.h"

// The image transformations that a HistAug network is conditioned on, and their distribution.

namespace slideaug::histaug {

struct TransformInfo {
  std::string_view name;
  int value_count = 0;  // A discrete value is in [0, value_count). Zero if it is continuous.
  int max_sampled_value = 1;

  bool is_discrete() const { return value_count > 0; }
};

// In alphabetical order.
std::span<const TransformInfo> ListTransforms();

// The distribution of one transformation's value. Its text is "hue=-0.1..0.1" for a uniform range,
// "crop@p=0.5" for the probability of a discrete transformation, or "rotation=2" for a constant.
struct TransformSetting {
  static absl::StatusOr<TransformSetting> FromText(std::string_view text);
  // The setting of all five published models.
  static TransformSetting GetPublished(const TransformInfo& info);

  std::string ToText() const;

  TransformInfo info;
  std::optional<double> probability;
  ValueRange range;  // Applies if there is no `probability`.
};

// Draws the value and the position of each of a model's transformations. Thread-safe.
class TransformSampler {
 public:
  // `order` is empty for a random order, or has the name of each of `settings`.
  static absl::StatusOr<TransformSampler> Create(std::vector<TransformSetting> settings,
                                                 std::vector<std::string> order);
  static absl::StatusOr<TransformSampler> FromMetadata(const ModelFile& file);
  void WriteMetadata(ModelFile& file) const;

  const std::vector<TransformSetting>& settings() const { return settings_; }

  // A code holds the value of each of settings(), and then the position of each.
  int64_t GetCodeWidth() const { return 2 * std::ssize(settings_); }

  // `row_index` selects the authors' instance-wise distribution; without it, the bag-wise one.
  void DrawCode(uint64_t draw_key, std::optional<int64_t> row_index, std::span<float> code) const;

 private:
  std::vector<TransformSetting> settings_;
  std::vector<std::string> order_;
};

}  // namespace slideaug::histaug
