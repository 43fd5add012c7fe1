#pragma once

#include <optional>

#include "core/transforms/pixels/pixel_span.h"
#include "core/transforms/stain/tissue.h"

// Macenko et al., 2009. See normalize.h.

namespace slideaug {

struct MacenkoStains {
  static std::optional<MacenkoStains> FromImage(ConstPixelSpan image);
  bool NormalizeImage(PixelSpan image) const;

  // The defaults are the method's standard reference values.
  Double3 haematoxylin = {0.5626, 0.7201, 0.4062};
  Double3 eosin = {0.2159, 0.8012, 0.5581};
  // The 99th percentile of each stain's concentration.
  double max_haematoxylin = 1.9705;
  double max_eosin = 1.0308;
};

// A linear map of optical densities, in which stains combine linearly.
struct MacenkoMap {
  static constexpr float kWhiteLevel = 240;

  static SLIDEAUG_HOST_DEVICE float ComputeDensity(float level) {
    return -0.69314718F * ComputeLog2((level + 1) * (1 / kWhiteLevel));
  }
  static SLIDEAUG_HOST_DEVICE float ComputeLevel(float density) {
    const float exponent = ClampToRange(-1.44269504F * density, -100.F, 1.F);
    return SelectMin(kWhiteLevel * ComputeExp2(exponent), 255.F);
  }

  SLIDEAUG_HOST_DEVICE Float3 MapLevels(Float3 levels) const {
    return ReplaceTissue(levels, (matrix * levels.Map<ComputeDensity>()).Map<ComputeLevel>());
  }

  Matrix3<float> matrix;
};

// Estimates the stains of an image in three passes over its pixels:
//
//   1. FitPlane takes the moments of the samples.
//   2. FitTails takes the tails of the slopes in that plane, and finds the stain vectors.
//   3. FitTails takes the tails of the concentrations.
//
// A pixel has two keys in each of the last two passes. A tail is the key at GetTailRank in
// descending order. Once a method has returned false, the image has no usable stains.
class MacenkoEstimator {
 public:
  static constexpr int kTailPassCount = 2;
  static constexpr float kExcludedKey = -1e30F;

  struct Keys {
    float first, second;
  };

  static SLIDEAUG_HOST_DEVICE TissueSample GetSample(Float3 levels) {
    constexpr float kMinStainedDensity = 0.15F;  // A stained pixel reaches this in every channel.
    const Float3 densities = levels.Map<MacenkoMap::ComputeDensity>();
    const float is_tissue = ComputeTissueWeight(levels) > 0 ? 1 : 0;
    return {is_tissue, densities.GetMin() >= kMinStainedDensity ? is_tissue : 0, densities};
  }

  static SLIDEAUG_HOST_DEVICE int64_t GetTailRank(double key_count) {
    return static_cast<int64_t>(round(0.01 * (key_count - 1)));
  }

  SLIDEAUG_HOST_DEVICE bool FitPlane(const TissueMoments& moments, int64_t pixel_count) {
    if (moments.count < SelectMax(8.0, kMinStainedFraction * static_cast<double>(pixel_count)))
      return false;
    stained_count_ = moments.count;
    tissue_count_ = moments.tissue_count;
    // The plane is that of the first two principal components. Its first axis points at the mean,
    // so sorting pixels by slope is equivalent to sorting them by angle.
    const Double3 normal = FindMinorAxis(moments.ComputeCovariance());
    const Double3 mean_axis = Normalize(moments.sums - normal * normal.Dot(moments.sums));
    first_axis_ = mean_axis.Cast<float>();
    second_axis_ = normal.Cross(mean_axis).Cast<float>();
    return true;
  }

  SLIDEAUG_HOST_DEVICE Keys GetKeys(int pass_index, Float3 levels) const {
    const TissueSample sample = GetSample(levels);
    const float first = sample.value.Dot(first_axis_);
    const float second = sample.value.Dot(second_axis_);
    const float slope = second / SelectMax(first, 1e-6F);
    const bool is_included = (pass_index == 0 ? sample.is_counted : sample.is_tissue) > 0;
    const Keys keys{pass_index == 0 ? slope : first, pass_index == 0 ? -slope : second};
    return {is_included ? keys.first : kExcludedKey, is_included ? keys.second : kExcludedKey};
  }

  SLIDEAUG_HOST_DEVICE int64_t GetPassTailRank(int pass_index) const {
    return GetTailRank(pass_index == 0 ? stained_count_ : tissue_count_);
  }

  SLIDEAUG_HOST_DEVICE bool FitTails(int pass_index, Keys tails) {
    // Below these thresholds, the two stains are indistinguishable or one of them is absent.
    constexpr double kMinAngle = 0.02;
    constexpr double kMinConcentration = 0.02;
    if (pass_index == 1) {
      stains_.max_haematoxylin = tails.first;
      stains_.max_eosin = tails.second;
      return tails.first >= kMinConcentration && tails.second >= kMinConcentration;
    }
    if (!(atanf(tails.first) + atanf(tails.second) >= kMinAngle)) return false;
    const Double3 upper = Normalize((first_axis_ + second_axis_ * tails.first).Cast<double>());
    const Double3 lower = Normalize((first_axis_ - second_axis_ * tails.second).Cast<double>());
    stains_.haematoxylin = upper.x > lower.x ? upper : lower;  // Haematoxylin absorbs more red.
    stains_.eosin = upper.x > lower.x ? lower : upper;
    // The axes become the rows of the stain matrix's pseudoinverse.
    const double cosine = upper.Dot(lower);
    const double scale = 1 / (1 - cosine * cosine);
    first_axis_ = ((stains_.haematoxylin - stains_.eosin * cosine) * scale).Cast<float>();
    second_axis_ = ((stains_.eosin - stains_.haematoxylin * cosine) * scale).Cast<float>();
    return true;
  }

  // These two require all passes to have succeeded.
  const MacenkoStains& stains() const { return stains_; }
  SLIDEAUG_HOST_DEVICE MacenkoMap CreateMap(const MacenkoStains& target) const {
    const Float3 first =
        (target.haematoxylin * (target.max_haematoxylin / stains_.max_haematoxylin)).Cast<float>();
    const Float3 second = (target.eosin * (target.max_eosin / stains_.max_eosin)).Cast<float>();
    return {{first_axis_ * first.x + second_axis_ * second.x,
             first_axis_ * first.y + second_axis_ * second.y,
             first_axis_ * first.z + second_axis_ * second.z}};
  }

 private:
  static SLIDEAUG_HOST_DEVICE Double3 Normalize(Double3 vector) {
    return vector * (1 / sqrt(SelectMax(vector.Dot(vector), 1e-300)));
  }

  // Returns the eigenvector of the smallest eigenvalue, which dominates the powers of the cofactor
  // matrix. Unlike a library's solver, this also runs in a GPU thread.
  static SLIDEAUG_HOST_DEVICE Double3 FindMinorAxis(Matrix3<double> covariance) {
    constexpr double kRidge = 1e-9;  // Keeps the cofactors of a singular matrix nonzero.
    covariance.x.x += kRidge;
    covariance.y.y += kRidge;
    covariance.z.z += kRidge;
    Matrix3<double> power = covariance.ComputeCofactors();
    for (int squaring_index = 0; squaring_index < 20; ++squaring_index) {
      const double trace = power.x.x + power.y.y + power.z.z;
      const double scale = 1 / (trace * trace);
      power = {power * power.x * scale, power * power.y * scale, power * power.z * scale};
    }
    if (power.x.x >= SelectMax(power.y.y, power.z.z)) return Normalize(power.x);
    return Normalize(power.y.y >= power.z.z ? power.y : power.z);
  }

  double stained_count_, tissue_count_;
  Float3 first_axis_, second_axis_;
  MacenkoStains stains_;
};

}  // namespace slideaug
