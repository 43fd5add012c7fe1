#pragma once

#include <span>
#include <vector>

#include "core/base/spooled_writer.h"
#include "core/io/bags/bag.h"

namespace slideaug {

// Accumulates the encoded tiles of one bag as one array per view, in bounded memory. Not
// thread-safe.
class FeatureCollector {
 public:
  // Temporary files are created next to `bag_path`.
  FeatureCollector(const std::vector<View>& views, int64_t feature_width, const Path& bag_path);

  // Both spans contain the values of all views, concatenated in the order of `views`.
  absl::Status AppendTile(std::span<const float> features, std::span<const float> parameters);

  std::vector<StoredView> ReleaseViews() &&;

 private:
  struct ViewWriters {
    View view;
    SpooledWriter features;
    SpooledWriter parameters;
  };

  std::vector<ViewWriters> writers_;
  int64_t feature_width_;
  int64_t parameters_per_tile_ = 0;
  int64_t tile_count_ = 0;
};

}  // namespace slideaug
