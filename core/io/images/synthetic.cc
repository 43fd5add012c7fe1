#include "core/io/images/synthetic.h"

#include <opencv2/core.hpp>
#include <opencv2/imgproc.hpp>

#include "core/io/images/mat.h"

namespace slideaug {
namespace {

cv::Point SamplePoint(cv::RNG& generator, ImageSize size) {
  return {generator.uniform(0, size.width), generator.uniform(0, size.height)};
}

cv::Point SampleNearbyPoint(cv::RNG& generator, cv::Point point, int max_offset) {
  return point + cv::Point{generator.uniform(-max_offset, max_offset),
                           generator.uniform(-max_offset, max_offset)};
}

// Simulates a camera's sensor noise and optical blur.
RgbImage AddNoiseAndBlur(const cv::Mat& canvas, cv::RNG& generator, double noise_deviation) {
  cv::Mat noise(canvas.size(), CV_32FC3);
  generator.fill(noise, cv::RNG::NORMAL, 0, noise_deviation);
  cv::Mat blurred;
  cv::add(canvas, noise, blurred, cv::noArray(), CV_32FC3);
  cv::GaussianBlur(blurred, blurred, {}, 0.8);
  RgbImage image = CreateWhiteImage({canvas.cols, canvas.rows});
  blurred.convertTo(AsMat(image), CV_8U);
  return image;
}

}  // namespace

RgbImage GenerateSyntheticTissue(ImageSize size, uint64_t seed, double stain_intensity) {
  cv::RNG generator(seed + 1);
  const cv::Scalar background(243, 242, 244);
  const auto sample_stain_colour = [&](const cv::Scalar& colour) {
    return background + (colour - background) * (stain_intensity * generator.uniform(0.6, 1.2));
  };
  cv::Mat canvas(size.height, size.width, CV_8UC3, background);
  for (int64_t fibre_index = 0; fibre_index < size.pixels() / 60; ++fibre_index) {
    const cv::Point start = SamplePoint(generator, size);
    const cv::Point end = SampleNearbyPoint(generator, start + cv::Point(18, 9), 8);
    const cv::Scalar eosin = sample_stain_colour({222, 140, 185});
    cv::line(canvas, start - cv::Point(9, 4), end, eosin, generator.uniform(1, 4), cv::LINE_AA);
  }
  for (int64_t nucleus_index = 0; nucleus_index < size.pixels() / 700; ++nucleus_index) {
    const cv::Point centre = SamplePoint(generator, size);
    const cv::Size axes{generator.uniform(4, 9), generator.uniform(3, 6)};
    const cv::Scalar haematoxylin = sample_stain_colour({85, 50, 135});
    cv::ellipse(canvas, centre, axes, generator.uniform(0, 180), 0, 360, haematoxylin, cv::FILLED,
                cv::LINE_AA);
  }
  return AddNoiseAndBlur(canvas, generator, 4 + 16 * stain_intensity);
}

RgbImage GenerateSyntheticPainting(ImageSize size, uint64_t seed) {
  cv::RNG generator(seed + 1);
  const auto sample_colour = [&] {
    return cv::Vec3d{generator.uniform(0., 255.), generator.uniform(0., 255.),
                     generator.uniform(0., 255.)};
  };
  const cv::Vec3d background = sample_colour();
  cv::Mat canvas(size.height, size.width, CV_8UC3, cv::Scalar(background));
  for (int64_t stroke_index = 0; stroke_index < size.pixels() / 150; ++stroke_index) {
    const cv::Point start = SamplePoint(generator, size);
    const cv::Point end = SampleNearbyPoint(generator, start, 30);
    const cv::Scalar stroke_colour((background + sample_colour() * 2) / 3);
    cv::line(canvas, start, end, stroke_colour, generator.uniform(2, 9), cv::LINE_AA);
  }
  return AddNoiseAndBlur(canvas, generator, 12);
}

}  // namespace slideaug
