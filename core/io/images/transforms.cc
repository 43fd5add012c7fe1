#include "core/io/images/transforms.h"

#include <algorithm>
#include <mutex>
#include <opencv2/imgproc.hpp>

#include "core/io/images/mat.h"

namespace slideaug {

RgbImage SampleRandomCrop(const RgbImage& image, double source_side, int output_side,
                          std::mt19937_64& generator) {
  const int span =
      std::clamp(static_cast<int>(source_side), 1, std::min(image.size.width, image.size.height));
  const auto sample_offset = [&](int length) {
    return std::uniform_int_distribution(0, length - span)(generator);
  };
  RgbImage crop = ResizeImage(AsMat(image)(cv::Rect{sample_offset(image.size.width),
                                                    sample_offset(image.size.height), span, span}),
                              {output_side, output_side});
  const cv::Mat pixels = AsMat(crop);
  if (generator() % 2 == 0) cv::transpose(pixels, pixels);
  if (const int flip_code = static_cast<int>(generator() % 4) - 1; flip_code < 2)
    cv::flip(pixels, pixels, flip_code);
  return crop;
}

RgbImage ApplyColourJitter(RgbImage image, double strength, std::mt19937_64& generator) {
  std::normal_distribution<double> normal;
  const cv::Mat pixels = AsMat(image);
  const cv::Scalar mean = cv::mean(pixels);
  const double contrast = std::exp(strength * normal(generator));
  const double brightness = normal(generator);
  cv::Matx34d colour_matrix;
  for (int output_channel = 0; output_channel < 3; ++output_channel) {
    colour_matrix(output_channel, 3) =
        mean[output_channel] + 75 * strength * (brightness + 0.5 * normal(generator));
    for (int input_channel = 0; input_channel < 3; ++input_channel) {
      colour_matrix(output_channel, input_channel) =
          (input_channel == output_channel ? contrast : 0) + 0.4 * strength * normal(generator);
      colour_matrix(output_channel, 3) -=
          colour_matrix(output_channel, input_channel) * mean[input_channel];
    }
  }
  cv::transform(pixels, pixels, colour_matrix);
  return image;
}

RgbImage DownscaleImage(RgbImage image, int max_short_side) {
  const double scale =
      static_cast<double>(max_short_side) / std::min(image.size.width, image.size.height);
  if (scale >= 1) return image;
  return ResizeImage(AsMat(image),
                     {cvRound(image.size.width * scale), cvRound(image.size.height * scale)});
}

RgbImage ResizeImage(RgbImage image, ImageSize size) {
  return image.size == size ? std::move(image) : ResizeImage(AsMat(image), size);
}

RgbImage CropCentre(const RgbImage& image, int max_side) {
  const ImageSize size{std::min(image.size.width, max_side), std::min(image.size.height, max_side)};
  return ResizeImage(
      AsMat(image)(cv::Rect((image.size.width - size.width) / 2,
                            (image.size.height - size.height) / 2, size.width, size.height)),
      size);
}

RgbImage CreateImageGrid(std::span<const RgbImage> images, int column_count, int gap_pixels) {
  const auto [width, height] = images[0].size;
  const int image_count = static_cast<int>(images.size());
  RgbImage grid = CreateWhiteImage(
      {column_count * (width + gap_pixels) - gap_pixels,
       (image_count + column_count - 1) / column_count * (height + gap_pixels) - gap_pixels});
  for (int i = 0; i < image_count; ++i) {
    AsMat(images[i]).copyTo(
        AsMat(grid)(cv::Rect(i % column_count * (width + gap_pixels),
                             i / column_count * (height + gap_pixels), width, height)));
  }
  return grid;
}

void DisableImageThreadPool() {
  static std::once_flag once;
  std::call_once(once, cv::setNumThreads, 0);
}

}  // namespace slideaug
