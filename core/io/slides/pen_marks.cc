#include "core/io/slides/pen_marks.h"

#include <algorithm>
#include <array>
#include <opencv2/geometry.hpp>
#include <opencv2/imgproc.hpp>
#include <vector>

#include "core/base/parallel.h"
#include "core/io/images/mat.h"

namespace slideaug {
namespace {

// Hues are in degrees, and saturation and value are in [0, 1].
struct HsvRange {
  double min_hue = 0;
  double max_hue = 360;
  double min_saturation = 0;
  double max_saturation = 1;
  double max_value = 1;
};

// H&E has hues from 260 to 345 degrees, and DAB from 15 to 40.
constexpr auto kInkColours = std::to_array<HsvRange>({
    {.min_hue = 70, .max_hue = 204, .min_saturation = 0.12},   // Green.
    {.min_hue = 204, .max_hue = 240, .min_saturation = 0.25},  // Blue.
    {.min_hue = 240, .max_hue = 254, .min_saturation = 0.5},   // Violet blue.
    {.min_hue = 344, .min_saturation = 0.3},                   // Red.
    {.max_hue = 10, .min_saturation = 0.3},                    // Red.
    {.max_saturation = 0.3, .max_value = 0.45},                // Tinted black.
    {.min_hue = 60, .max_value = 0.25},                        // Black.
});
// The blurred edge of a stroke has the ink's hue at any saturation.
constexpr auto kEdgeColours =
    std::to_array<HsvRange>({{.min_hue = 70, .max_hue = 256}, {.min_hue = 342}, {.max_hue = 12}});

constexpr double kMinStrokeMicrometres = 16;  // Wider than a nucleus or a red blood cell.
constexpr double kMaxEdgeMicrometres = 96;
constexpr double kCellMicrometres = 128;  // Each cell of a square grid gets at most one probe.
constexpr int kMinCellSide = 16;          // In thumbnail pixels. Bounds the number of probes.
constexpr double kProbeMicrometres = 48;
constexpr int kProbeSide = 24;
constexpr double kMaxInkDetail = 0.03;  // 99% of real H&E and IHC probes have more.

cv::Mat SelectColours(const cv::Mat& hsv, std::span<const HsvRange> ranges) {
  cv::Mat mask = cv::Mat::zeros(hsv.size(), CV_8U);
  cv::Mat range_mask;
  for (const HsvRange& range : ranges) {
    cv::inRange(hsv, cv::Scalar(range.min_hue / 2, 255 * range.min_saturation, 0),
                cv::Scalar(range.max_hue / 2, 255 * range.max_saturation, 255 * range.max_value),
                range_mask);
    mask |= range_mask;
  }
  return mask;
}

// Returns the mean deviation from the local median, relative to the light that the probe absorbs.
// Unlike a mean filter, a median filter preserves the edge of a stroke.
double MeasureDetail(const RgbImage& probe) {
  constexpr int kMedianSide = 7;
  cv::Mat grey;
  cv::cvtColor(AsMat(probe), grey, cv::COLOR_RGB2GRAY);
  cv::Mat median;
  cv::medianBlur(grey, median, kMedianSide);
  return cv::norm(grey, median, cv::NORM_L1) / cv::norm(256 - grey, cv::NORM_L1);
}

std::vector<cv::Rect> ListNonzeroCells(const cv::Mat& mask, int cell_side) {
  std::vector<cv::Rect> cells;
  for (int y = 0; y < mask.rows; y += cell_side) {
    for (int x = 0; x < mask.cols; x += cell_side) {
      const cv::Rect cell = cv::Rect(x, y, cell_side, cell_side) & cv::Rect({}, mask.size());
      if (cv::hasNonZero(mask(cell))) cells.push_back(cell);
    }
  }
  return cells;
}

}  // namespace

absl::StatusOr<cv::Mat> DetectPenMarks(const cv::Mat& thumbnail, const cv::Mat& foreground_mask,
                                       double mpp, ProbeReader read_probe, int thread_count) {
  const auto create_kernel = [&](double radius_micrometres) {
    const int side = 2 * std::max(1, static_cast<int>(radius_micrometres / mpp)) + 1;
    return cv::getStructuringElement(cv::MORPH_RECT, {side, side});
  };
  cv::Mat hsv;
  cv::cvtColor(thumbnail, hsv, cv::COLOR_RGB2HSV);
  cv::Mat ink_mask = SelectColours(hsv, kInkColours) & foreground_mask;
  const cv::Mat stroke_kernel = create_kernel(kMinStrokeMicrometres / 2);
  cv::morphologyEx(ink_mask, ink_mask, cv::MORPH_OPEN, stroke_kernel);
  const std::vector<cv::Rect> cells =
      ListNonzeroCells(ink_mask, std::max(kMinCellSide, static_cast<int>(kCellMicrometres / mpp)));
  if (cells.empty()) return ink_mask;

  // A probe is as far as possible from the edges of the area and of the thumbnail.
  cv::Mat edge_distance;
  cv::copyMakeBorder(ink_mask, edge_distance, 1, 1, 1, 1, cv::BORDER_CONSTANT, 0);
  cv::distanceTransform(edge_distance, edge_distance, cv::DIST_L1, 3);
  ABSL_RETURN_IF_ERROR(
      ParallelFor(std::ssize(cells), thread_count, [&](int64_t cell_index) -> absl::Status {
        const cv::Rect cell = cells[cell_index];
        cv::Point centre;
        cv::minMaxLoc(edge_distance(cell + cv::Point(1, 1)), nullptr, nullptr, nullptr, &centre);
        ABSL_ASSIGN_OR_RETURN(const RgbImage probe,
                              read_probe(cell.tl() + centre, kProbeMicrometres, kProbeSide));
        if (MeasureDetail(probe) > kMaxInkDetail) ink_mask(cell).setTo(0);
        return absl::OkStatus();
      }));

  cv::Mat neighbourhood;
  cv::dilate(ink_mask, neighbourhood, create_kernel(kMaxEdgeMicrometres));
  cv::dilate(ink_mask, ink_mask, stroke_kernel);
  ink_mask |= neighbourhood & SelectColours(hsv, kEdgeColours);
  return ink_mask;
}

}  // namespace slideaug
