#pragma once

#include <opencv2/core.hpp>
#include <stop_token>

#include "core/io/slides/slide.h"

namespace slideaug {

// A thumbnail of a slide area and its tissue mask, which excludes pen marks.
class TissueMap {
 public:
  // Memory use is independent of the size of `area`. Returns CANCELLED if a stop is requested.
  static absl::StatusOr<TissueMap> Create(const Slide& slide, Area area, double slide_mpp,
                                          int thread_count, const std::stop_token& stop_token);

  // Returns the fraction of a square that is tissue, in [0, 1].
  double ComputeTissueFraction(Point corner, int64_t span) const;

  // True if the area is mostly dark and has no glass, as in fluorescence.
  bool is_dark_field() const { return is_dark_field_; }

  // Returns the thumbnail with the tissue outlined in green and the tiles in blue.
  RgbImage DrawOverlay(const TileGrid& grid) const;

 private:
  absl::Status ComputeMask(const Slide& slide, double slide_mpp, int thread_count,
                           const std::stop_token& stop_token);
  cv::Rect ToMaskRect(Point corner, int64_t span) const;

  Area area_;
  int64_t downsample_ = 1;  // Level-0 pixels per thumbnail pixel.
  RgbImage thumbnail_;
  cv::Mat mask_;
  bool is_dark_field_ = false;
};

}  // namespace slideaug
