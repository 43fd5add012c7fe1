#include "core/io/images/mat.h"

#include <algorithm>
#include <opencv2/imgproc.hpp>

namespace slideaug {

cv::Mat AsMat(const RgbImage& image) {
  return {image.size.height, image.size.width, CV_8UC3, const_cast<char*>(image.bytes.data())};
}

RgbImage CreateWhiteImage(ImageSize size) { return {size, std::string(size.pixels() * 3, '\xFF')}; }

RgbImage ResizeImage(const cv::Mat& pixels, ImageSize size) {
  RgbImage image = CreateWhiteImage(size);
  cv::resize(pixels, AsMat(image), {size.width, size.height}, 0, 0,
             size.width < pixels.cols ? cv::INTER_AREA : cv::INTER_LINEAR);
  return image;
}

cv::Mat CompositeOnWhite(const cv::Mat& bgra, bool is_premultiplied) {
  cv::Mat bgr(bgra.size(), CV_8UC3);
  std::transform(bgra.begin<cv::Vec4b>(), bgra.end<cv::Vec4b>(), bgr.begin<cv::Vec3b>(),
                 [&](const cv::Vec4b& pixel) {
                   const auto blend_channel = [&](int channel) {
                     const int colour = is_premultiplied ? pixel[channel]
                                                         : (pixel[channel] * pixel[3] + 127) / 255;
                     return cv::saturate_cast<uchar>(colour + 255 - pixel[3]);
                   };
                   return cv::Vec3b(blend_channel(0), blend_channel(1), blend_channel(2));
                 });
  return bgr;
}

void ConvertYCbCrToRgb(const cv::Mat& pixels) {
  cv::Mat ycrcb(pixels.size(), CV_8UC3);
  cv::mixChannels(pixels, ycrcb, {0, 0, 1, 2, 2, 1});
  cv::cvtColor(ycrcb, pixels, cv::COLOR_YCrCb2RGB);
}

void CopyOverlap(const cv::Mat& source, cv::Point offset, const cv::Mat& destination) {
  const cv::Rect overlap = cv::Rect(offset, source.size()) & cv::Rect({}, destination.size());
  if (!overlap.empty()) source(overlap - offset).copyTo(destination(overlap));
}

}  // namespace slideaug
