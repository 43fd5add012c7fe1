#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "core/base/rgb_image.h"

namespace slideaug {

class DeviceExecutor;
class Stylizer;

// The statistics of the style images that requests have sent to one model, by image digest. A
// trainer sends the same images with every request, and encoding one takes several times as long as
// stylising a tile with the student. Thread-safe.
class StyleStatisticsCache {
 public:
  std::optional<std::vector<float>> FindStatistics(const std::string& key) const;
  void InsertStatistics(const std::string& key, std::vector<float> statistics);

 private:
  mutable absl::Mutex mutex_;
  std::map<std::string, std::vector<float>> statistics_by_key_ ABSL_GUARDED_BY(mutex_);
};

// A style image that was sent with a request. It is decoded and encoded when a tile first draws it.
// Errors that the image causes are remembered; after any other failure the next tile tries again.
// Thread-safe.
class RequestStyle {
 public:
  // `image` has passed ReadTileSize.
  RequestStyle(Tile image, StyleStatisticsCache& cache);

  // The memory that Preprocess may hold until GetStatistics has run.
  int64_t decoded_byte_count() const { return decoded_byte_count_; }

  // On a host thread: finds the statistics in the cache, or decodes and resizes the image.
  absl::Status Preprocess();

  // On a device thread, after Preprocess has succeeded. The result is valid while this object
  // exists. Throws if the device runs out of memory.
  absl::StatusOr<std::span<const float>> GetStatistics(const Stylizer& stylizer,
                                                       DeviceExecutor& executor);

 private:
  const Tile image_;
  const int64_t decoded_byte_count_;
  StyleStatisticsCache& cache_;

  absl::Mutex mutex_;
  std::string cache_key_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::optional<RgbImage> resized_image_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::vector<float>> statistics_ ABSL_GUARDED_BY(mutex_);  // Set at most once.
};

}  // namespace slideaug
