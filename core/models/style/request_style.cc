#include "core/models/style/request_style.h"

#include <utility>

#include "core/base/status.h"
#include "core/io/images/tile_codec.h"
#include "core/io/weights/sha256.h"
#include "core/models/style/stylizer.h"

namespace slideaug {
namespace {

constexpr size_t kMaxCachedStyleCount = 16'384;

int64_t ComputeResizedByteCount(const Tile& image) {
  // An image that cannot be resized fails in Preprocess, and then holds nothing.
  return ScaleToShortSide(*ReadTileSize(image), kStyleSize).value_or(ImageSize()).pixels() * 3;
}

absl::StatusOr<RgbImage> DecodeAndResize(const Tile& image) {
  ABSL_ASSIGN_OR_RETURN(const RgbImage decoded_image, DecodeTile(image));
  return ResizeStyleImage(decoded_image);
}

}  // namespace

std::optional<StyleStatistics> StyleStatisticsCache::FindStatistics(const std::string& key) const {
  const absl::MutexLock lock(mutex_);
  const auto found = statistics_by_key_.find(key);
  if (found == statistics_by_key_.end()) return std::nullopt;
  return found->second;
}

void StyleStatisticsCache::InsertStatistics(const std::string& key, StyleStatistics statistics) {
  const absl::MutexLock lock(mutex_);
  if (statistics_by_key_.size() == kMaxCachedStyleCount) statistics_by_key_.clear();
  statistics_by_key_[key] = std::move(statistics);
}

RequestStyle::RequestStyle(Tile image, StyleStatisticsCache& cache)
    : image_(std::move(image)),
      decoded_byte_count_(ComputeResizedByteCount(image_)),
      cache_(cache) {}

absl::Status RequestStyle::Preprocess() {
  const absl::MutexLock lock(mutex_);
  if (!status_.ok() || statistics_ || resized_image_) return status_;
  cache_key_ = absl::StrCat(ComputeSha256(image_.bytes), std::to_underlying(image_.encoding), " ",
                            image_.size.width);
  statistics_ = cache_.FindStatistics(cache_key_);
  if (statistics_) return absl::OkStatus();
  absl::StatusOr<RgbImage> resized_image = DecodeAndResize(image_);
  if (absl::IsInvalidArgument(resized_image.status())) status_ = resized_image.status();
  ABSL_ASSIGN_OR_RETURN(resized_image_, std::move(resized_image));
  return absl::OkStatus();
}

absl::StatusOr<std::span<const float>> RequestStyle::GetStatistics(const Stylizer& stylizer,
                                                                   DeviceExecutor& executor) {
  const absl::MutexLock lock(mutex_);
  if (!statistics_ && status_.ok()) {
    // Returns an error only for an overflow, which the same image would cause again.
    absl::StatusOr<StyleStatistics> statistics =
        stylizer.ComputeStyleStatistics(*resized_image_, executor);
    resized_image_.reset();
    status_ = statistics.status();
    if (status_.ok()) cache_.InsertStatistics(cache_key_, statistics_.emplace(*statistics));
  }
  ABSL_RETURN_IF_ERROR(status_);
  return *statistics_;
}

}  // namespace slideaug
