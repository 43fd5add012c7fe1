#pragma once

#include <opencv2/core.hpp>

#include "core/base/rgb_image.h"

// Conversions between RgbImage and cv::Mat.

namespace slideaug {

// Returns a matrix that aliases `image.bytes`. OpenCV has no read-only matrix type, so the caller
// must not write through it if `image` is const.
cv::Mat AsMat(const RgbImage& image);

RgbImage CreateWhiteImage(ImageSize size);

// Resizes 8-bit RGB pixels: area averaging for downscaling, bilinear interpolation for upscaling.
RgbImage ResizeImage(const cv::Mat& pixels, ImageSize size);

// Converts 8-bit BGRA to BGR on a white background.
cv::Mat CompositeOnWhite(const cv::Mat& bgra, bool is_premultiplied);

// Converts 8-bit full-range YCbCr, as in JPEG, to RGB in place.
void ConvertYCbCrToRgb(const cv::Mat& pixels);

// Copies the part of `source` that overlaps `destination`. `offset` is the position of the top-left
// pixel of `source` in `destination`.
void CopyOverlap(const cv::Mat& source, cv::Point offset, const cv::Mat& destination);

}  // namespace slideaug
