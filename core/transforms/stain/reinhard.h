#pragma once

#include <optional>

#include "core/transforms/pixels/pixel_span.h"
#include "core/transforms/stain/tissue.h"

// Reinhard et al., 2001, in CIELAB. See normalize.h.

namespace slideaug {

// An affine map of each CIELAB coordinate. Levels are sRGB, and the white point is D65.
struct ReinhardMap {
  static SLIDEAUG_HOST_DEVICE Float3 ConvertToLab(Float3 levels) {
    // Each row is divided by the white point's coordinate.
    const Matrix3<float> to_xyz{Float3{0.412453F, 0.357580F, 0.180423F} * (1 / 0.950456F),
                                Float3{0.212671F, 0.715160F, 0.072169F},
                                Float3{0.019334F, 0.119193F, 0.950227F} * (1 / 1.088754F)};
    const Float3 f = (to_xyz * levels.Map<DecodeGamma>()).Map<CompressCoordinate>();
    return {116 * f.y - 16, 500 * (f.x - f.y), 200 * (f.y - f.z)};
  }

  SLIDEAUG_HOST_DEVICE Float3 MapLevels(Float3 levels) const {
    const Float3 lab = ConvertToLab(levels) * scale + shift;
    const float y = (lab.x + 16) * (1.F / 116);
    const Float3 f{y + lab.y * (1.F / 500), y, y - lab.z * (1.F / 200)};
    const Float3 white{0.950456F, 1, 1.088754F};
    const Matrix3<float> to_rgb{Float3{3.240479F, -1.53715F, -0.498535F} * white,
                                Float3{-0.969256F, 1.875991F, 0.041556F} * white,
                                Float3{0.055648F, -0.204043F, 1.057311F} * white};
    return ReplaceTissue(levels, (to_rgb * f.Map<ExpandCoordinate>()).Map<EncodeGamma>());
  }

  // Each power below is a Chebyshev interpolant in a square or fourth root, over the range in which
  // it applies. The error is below 2e-5.
  static SLIDEAUG_HOST_DEVICE float EvaluatePolynomial(float x, float c0, float c1, float c2,
                                                       float c3, float c4, float c5) {
    return c0 + x * (c1 + x * (c2 + x * (c3 + x * (c4 + x * c5))));
  }
  static SLIDEAUG_HOST_DEVICE float DecodeGamma(float level) {
    const float base = level * (1 / (255 * 1.055F)) + 0.055F / 1.055F;
    // base^2.4
    const float power = base * base *
                        EvaluatePolynomial(sqrtf(base), 0.0372697F, 1.3224287F, -0.7536025F,
                                           0.6784269F, -0.3724940F, 0.0879751F);
    return level > 255 * 0.04045F ? power : level * (1 / (255 * 12.92F));
  }
  static SLIDEAUG_HOST_DEVICE float EncodeGamma(float intensity) {
    intensity = ClampToRange(intensity, 0.F, 1.F);
    // intensity^(1 / 2.4)
    const float power = EvaluatePolynomial(sqrtf(sqrtf(intensity)), -0.0062841F, 0.1563735F,
                                           1.1793498F, -0.5284888F, 0.2585329F, -0.0594872F);
    return intensity > 0.0031308F ? 255 * 1.055F * power - 255 * 0.055F : 255 * 12.92F * intensity;
  }
  static SLIDEAUG_HOST_DEVICE float CompressCoordinate(float value) {
    const float cube_root = EvaluatePolynomial(sqrtf(sqrtf(value)), -0.0142782F, 0.5036071F,
                                               0.8567955F, -0.5634361F, 0.2803534F, -0.0630440F);
    return value > 0.008856F ? cube_root : 7.787F * value + 16.F / 116;
  }
  static SLIDEAUG_HOST_DEVICE float ExpandCoordinate(float value) {
    return value > 0.206893F ? value * value * value : (value - 16.F / 116) * (1 / 7.787F);
  }

  Float3 scale, shift;
};

struct ReinhardStatistics {
  // A smaller standard deviation is only quantisation noise, which must not be amplified.
  static constexpr double kMinDeviation = 0.25;

  static std::optional<ReinhardStatistics> FromImage(ConstPixelSpan image);
  bool NormalizeImage(PixelSpan image) const;

  static SLIDEAUG_HOST_DEVICE TissueSample GetSample(Float3 levels) {
    const float is_tissue = ComputeTissueWeight(levels) > 0 ? 1 : 0;
    return {is_tissue, is_tissue, ReinhardMap::ConvertToLab(levels)};
  }

  // Returns false for a blank or uniform image.
  SLIDEAUG_HOST_DEVICE bool FitMoments(const TissueMoments& moments, int64_t pixel_count) {
    if (moments.count < kMinStainedFraction * static_cast<double>(pixel_count)) return false;
    const Matrix3<double> covariance = moments.ComputeCovariance();
    mean = moments.GetMean();
    standard_deviation =
        Double3{covariance.x.x, covariance.y.y, covariance.z.z}.Map<ComputeDeviation>();
    return standard_deviation.GetMax() >= kMinDeviation;
  }

  SLIDEAUG_HOST_DEVICE ReinhardMap CreateMap(const ReinhardStatistics& target) const {
    const Double3 scale{ComputeScale(standard_deviation.x, target.standard_deviation.x),
                        ComputeScale(standard_deviation.y, target.standard_deviation.y),
                        ComputeScale(standard_deviation.z, target.standard_deviation.z)};
    return {scale.Cast<float>(), (target.mean - scale * mean).Cast<float>()};
  }

  static SLIDEAUG_HOST_DEVICE double ComputeDeviation(double variance) {
    return sqrt(SelectMax(variance, 0.0));
  }
  static SLIDEAUG_HOST_DEVICE double ComputeScale(double deviation, double target_deviation) {
    return deviation < kMinDeviation ? 1 : target_deviation / deviation;
  }

  // The defaults are the averages over the tissue tiles of OpenSlide's test slide CMU-1.
  Double3 mean = {52.5, 26.7, -11.3};
  Double3 standard_deviation = {22.0, 13.3, 9.5};
};

}  // namespace slideaug
