#pragma once

#include <opencv2/core.hpp>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/base/rgb_image.h"

namespace slideaug {

// Reads a square of the slide that is centred on a thumbnail pixel, at `side` x `side` pixels.
// Called concurrently.
using ProbeReader = absl::FunctionRef<absl::StatusOr<RgbImage>(cv::Point centre,
                                                               double width_micrometres, int side)>;

// Returns a mask of the blue, green, red and black pen marks among the nonzero pixels of
// `foreground_mask`. `thumbnail` is RGB at `mpp` micrometres per pixel.
//
// Colour alone cannot separate ink from a haematoxylin counterstain, blood or trichrome. Ink lies
// on the coverslip, outside the focal plane, so it has no detail at the scale of nuclei. The
// thumbnail is too coarse to show that, so `read_probe` samples each area that has an ink's colour.
absl::StatusOr<cv::Mat> DetectPenMarks(const cv::Mat& thumbnail, const cv::Mat& foreground_mask,
                                       double mpp, ProbeReader read_probe, int thread_count);

}  // namespace slideaug
