#include "core/io/slides/tissue_map.h"

#include <algorithm>
#include <opencv2/imgproc.hpp>

#include "core/base/parallel.h"
#include "core/io/images/mat.h"
#include "core/io/slides/pen_marks.h"

namespace slideaug {
namespace {

constexpr int64_t kMaxThumbnailSide = 2048;
constexpr double kReadBlockSide = 1024;  // In pixels of the slide level that is read.
// Chroma is a pixel's maximum channel minus its minimum. Unlike saturation, it is low for dust,
// shadows and black borders as well as for the glass background.
constexpr int kMaxBackgroundChroma = 8;
constexpr double kSmoothingMicrometres = 8;  // Box filter width, to suppress colour noise.
constexpr double kMaxGapMicrometres = 48;    // Narrower gaps, such as fat cells, count as tissue.

cv::Mat ComputeChroma(const cv::Mat& rgb) {
  std::vector<cv::Mat> channels;
  cv::split(rgb, channels);
  return cv::max(channels[0], cv::max(channels[1], channels[2])) -
         cv::min(channels[0], cv::min(channels[1], channels[2]));
}

// Some scanners tint the background. Estimates the tint from the brightest nearly grey pixels,
// excluding the pure white of unscanned areas.
cv::Scalar EstimateBackgroundTint(const cv::Mat& rgb) {
  cv::Mat grey;
  cv::cvtColor(rgb, grey, cv::COLOR_RGB2GRAY);
  const cv::Mat candidates = (grey > 190) & (grey < 255) & (ComputeChroma(rgb) < 30);
  const cv::Scalar background = cv::mean(rgb, candidates & (grey >= cv::mean(grey, candidates)[0]));
  return background - cv::Scalar::all(std::min({background[0], background[1], background[2]}));
}

// Detects an image that is mostly dark and has no bright background, as in fluorescence.
bool IsDarkField(const cv::Mat& rgb) {
  cv::Mat grey;
  cv::cvtColor(rgb, grey, cv::COLOR_RGB2GRAY);
  const auto pixel_count = static_cast<double>(grey.total());
  return cv::countNonZero(grey < 48) > 0.5 * pixel_count &&
         cv::countNonZero(grey > 190) < 0.02 * pixel_count;
}

cv::Size GetKernelSize(double width_micrometres, double mpp) {
  const int side = 2 * std::min(static_cast<int>(width_micrometres / mpp / 2), 15) + 1;
  return {side, side};
}

cv::Mat ComputeForegroundMask(const cv::Mat& rgb) {
  cv::Mat mask = (ComputeChroma(rgb) > kMaxBackgroundChroma) &
                 (ComputeChroma(rgb - EstimateBackgroundTint(rgb)) > kMaxBackgroundChroma);
  cv::medianBlur(mask, mask, 3);
  return mask;
}

}  // namespace

absl::StatusOr<TissueMap> TissueMap::Create(const Slide& slide, Area area, double slide_mpp,
                                            int thread_count, const std::stop_token& stop_token) {
  TissueMap map;
  map.area_ = area;
  const int64_t min_downsample = (std::max(area.width, area.height) - 1) / kMaxThumbnailSide + 1;
  const double level_downsample =
      slide.downsamples()[slide.SelectLevel(2.0 * static_cast<double>(min_downsample))];
  const int64_t downsample = map.downsample_ =
      std::max<int64_t>(min_downsample, std::llround(level_downsample));
  map.thumbnail_ = CreateWhiteImage({static_cast<int>((area.width - 1) / downsample + 1),
                                     static_cast<int>((area.height - 1) / downsample + 1)});
  const cv::Mat thumbnail = AsMat(map.thumbnail_);

  const int block_side = std::clamp(
      static_cast<int>(kReadBlockSide * level_downsample / static_cast<double>(downsample)), 1,
      std::max(thumbnail.cols, thumbnail.rows));
  const int64_t blocks_per_row = (thumbnail.cols - 1) / block_side + 1;
  ABSL_RETURN_IF_ERROR(
      ParallelFor(blocks_per_row * ((thumbnail.rows - 1) / block_side + 1), thread_count,
                  [&](int64_t block_index) -> absl::Status {
                    if (stop_token.stop_requested()) return absl::CancelledError();
                    const cv::Rect block_rect =
                        cv::Rect(static_cast<int>(block_index % blocks_per_row) * block_side,
                                 static_cast<int>(block_index / blocks_per_row) * block_side,
                                 block_side, block_side) &
                        cv::Rect({}, thumbnail.size());
                    ABSL_ASSIGN_OR_RETURN(const RgbImage block,
                                          slide.ReadRegion({area.x + block_rect.x * downsample,
                                                            area.y + block_rect.y * downsample},
                                                           block_side * downsample, block_side));
                    AsMat(block)(cv::Rect({}, block_rect.size())).copyTo(thumbnail(block_rect));
                    return absl::OkStatus();
                  }));
  ABSL_RETURN_IF_ERROR(map.ComputeMask(slide, slide_mpp, thread_count, stop_token));
  return map;
}

absl::Status TissueMap::ComputeMask(const Slide& slide, double slide_mpp, int thread_count,
                                    const std::stop_token& stop_token) {
  const double mpp = slide_mpp * static_cast<double>(downsample_);
  cv::Mat smoothed;
  cv::blur(AsMat(thumbnail_), smoothed, GetKernelSize(kSmoothingMicrometres, mpp));
  mask_ = ComputeForegroundMask(smoothed);
  is_dark_field_ = IsDarkField(smoothed);
  const auto read_probe = [&](cv::Point centre, double width_micrometres,
                              int side) -> absl::StatusOr<RgbImage> {
    if (stop_token.stop_requested()) return absl::CancelledError();
    const int64_t span = std::max<int64_t>(side, std::llround(width_micrometres / slide_mpp));
    const int64_t offset = (downsample_ - span) / 2;
    return slide.ReadRegion(
        {area_.x + centre.x * downsample_ + offset, area_.y + centre.y * downsample_ + offset},
        span, side);
  };
  if (!is_dark_field_) {
    ABSL_ASSIGN_OR_RETURN(const cv::Mat ink_mask,
                          DetectPenMarks(smoothed, mask_, mpp, read_probe, thread_count));
    mask_.setTo(0, ink_mask);
  }
  cv::morphologyEx(
      mask_, mask_, cv::MORPH_CLOSE,
      cv::getStructuringElement(cv::MORPH_RECT, GetKernelSize(kMaxGapMicrometres, mpp)));
  return absl::OkStatus();
}

cv::Rect TissueMap::ToMaskRect(Point corner, int64_t span) const {
  const auto to_mask_coordinate = [&](int64_t offset) {
    return static_cast<int>((offset + downsample_ / 2) / downsample_);
  };
  const int x = std::min(to_mask_coordinate(corner.x - area_.x), mask_.cols - 1);
  const int y = std::min(to_mask_coordinate(corner.y - area_.y), mask_.rows - 1);
  return cv::Rect(x, y, std::max(1, to_mask_coordinate(corner.x - area_.x + span) - x),
                  std::max(1, to_mask_coordinate(corner.y - area_.y + span) - y)) &
         cv::Rect({}, mask_.size());
}

double TissueMap::ComputeTissueFraction(Point corner, int64_t span) const {
  const cv::Rect rect = ToMaskRect(corner, span);
  return rect.empty() ? 0 : static_cast<double>(cv::countNonZero(mask_(rect))) / rect.area();
}

RgbImage TissueMap::DrawOverlay(const TileGrid& grid) const {
  RgbImage overlay = thumbnail_;
  const cv::Mat canvas = AsMat(overlay);
  for (const Point corner : grid.corners)
    cv::rectangle(canvas, ToMaskRect(corner, grid.span) + cv::Size(1, 1), {0, 60, 220});
  std::vector<std::vector<cv::Point>> contours;
  cv::findContours(mask_, contours, cv::RETR_LIST, cv::CHAIN_APPROX_SIMPLE);
  cv::polylines(canvas, contours, /*isClosed=*/true, {0, 170, 0}, 2);
  return overlay;
}

}  // namespace slideaug
