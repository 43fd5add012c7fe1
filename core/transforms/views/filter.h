#pragma once

#include <vector>

#include "core/transforms/pixels/pixel_math.h"
#include "core/transforms/pixels/pixel_span.h"

namespace slideaug {

// A symmetric, separable filter with reflected borders, in 16-bit fixed-point arithmetic. Columns
// are filtered first. Weights and sums have 8 fractional bits.
struct Filter {
  static constexpr int kMaxRadius = 30;

  // A Gaussian filter whose standard deviation is `sigma` pixels, at most 10. Its weights are those
  // of cv::GaussianBlur, which is part of the seed contract.
  static Filter FromSigma(float sigma);

  // Computes blurred + factor * (image - blurred), where `blurred` has passed a 5 x 5 binomial
  // filter, whose standard deviation is 1 pixel. A factor of 1 keeps the image, and a larger one,
  // at most 8, sharpens it.
  static Filter FromSharpness(float factor);

  // `column` points to a level in the first row.
  SLIDEAUG_HOST_DEVICE uint16_t SumColumn(const uint8_t* column, ImageSize size, int y) const {
    const int stride = 3 * size.width;
    int sum = weights[0] * column[y * stride];
    for (int offset = 1; offset <= radius; ++offset) {
      sum += weights[offset] * (column[ReflectCoordinate(y - offset, size.height - 1) * stride] +
                                column[ReflectCoordinate(y + offset, size.height - 1) * stride]);
    }
    return static_cast<uint16_t>(sum);
  }

  // Returns the filtered value of `level`. `sums` points to a column sum of a row's first pixel.
  SLIDEAUG_HOST_DEVICE int FilterRow(const uint16_t* sums, int width, int x, int level) const {
    int sum = GetTruncationBias() + (sums[3 * x] * weights[0] >> 8);
    for (int offset = 1; offset <= radius; ++offset) {
      const int mean = (sums[3 * ReflectCoordinate(x - offset, width - 1)] +
                        sums[3 * ReflectCoordinate(x + offset, width - 1)] + 1) >>
                       1;
      sum += mean * weights[offset] >> 7;
    }
    if (!is_sharpening) return (sum + 128) >> 8;
    const int detail = (((level << 7) - (sum >> 1)) * detail_gain + (1 << 14)) >> 15;
    return ClampToRange(level + ((detail + 8) >> 4), 0, 255);
  }

  // The mean of what the products of a row lose by truncation.
  SLIDEAUG_HOST_DEVICE int GetTruncationBias() const { return (radius + 1) / 2; }

  int radius;
  bool is_sharpening;
  int16_t detail_gain;  // The factor minus 1, with 12 fractional bits.
  // By distance from the centre. Only the first exceeds 64, and it is 256 only if the radius is 0.
  uint16_t weights[kMaxRadius + 1];  // NOLINT(modernize-avoid-c-arrays): device code
};

// The spans have one size and do not overlap.
void ApplyFilter(ConstPixelSpan source, const Filter& filter, PixelSpan destination);

// Returns an odd number of weights with a sum of 1. The radius is rounded as in OpenCV.
std::vector<double> ComputeGaussianWeights(double sigma, int radius_in_sigmas);

}  // namespace slideaug
