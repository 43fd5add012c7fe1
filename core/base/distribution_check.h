#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"

// Detects features that cannot come from the distribution that a model was fitted to: another
// encoder's, or the same encoder's after normalisation. The limits lie outside the differences
// between hospitals; docs/bags.md gives them.

namespace slideaug {

// The reference distribution. Immutable once shared, and therefore thread-safe.
class FeatureDistribution {
 public:
  static constexpr size_t kAxisCount = 16;

  // Each feature's mean and standard deviation.
  FeatureDistribution(std::span<const float> mean, std::span<const float> deviation);

  // Enables the test of the directions in which rows vary. `axes` is row-major (D, R): the
  // principal axes of the standardised features. `variance_fractions` is (R) and decreasing. No
  // effect if the leading axes do not explain enough of the variance to identify an encoder.
  void SetPrincipalAxes(std::span<const float> axes, std::span<const float> variance_fractions);

  // Declares that the moments give only an order of magnitude, so that only the norm is tested.
  void MarkApproximate() { is_approximate_ = true; }

  // The norm of `row` divided by the reference's root-mean-square row norm.
  double ComputeRelativeNorm(std::span<const float> row) const;

  // Whether this one row is large enough to dominate any statistic or gradient that includes it.
  bool IsExtremeRow(std::span<const float> row) const;

 private:
  friend class DistributionCheck;

  std::vector<float> mean_, inverse_deviation_;
  double expected_norm_ = 0;
  bool is_approximate_ = false;
  std::vector<std::array<float, kAxisCount>> axes_;  // One element per feature, or empty.
  double explained_fraction_ = 0;                    // Of the variance, by `axes_`.
};

// Tests a sample of one bag's rows. A few unusual rows do not fail it, and rows of zeros, which are
// padding, are ignored.
class DistributionCheck {
 public:
  // A sample of this many rows, spread evenly over the bag, is enough.
  static constexpr int64_t kSampleRowCount = 32;

  explicit DistributionCheck(const FeatureDistribution& reference);

  // Ignores a row that is not finite, which is a different error.
  void AddRow(std::span<const float> row);

  // An INVALID_ARGUMENT error that states the mismatch. The caller adds the file and the remedy.
  absl::Status GetStatus() const;

 private:
  struct CoordinateSums {
    std::array<float, FeatureDistribution::kAxisCount> sum{};
    double energy = 0;
  };

  // Returns `coordinate_sums_` plus the terms of the first `row_count` pending rows.
  CoordinateSums AddPendingRows(size_t row_count) const;
  // How far the rows' variation follows the reference's axes: 1 as in training, 0 as by chance.
  double ComputeAxisAlignment() const;

  const FeatureDistribution& reference_;
  std::vector<double> relative_norms_;
  std::vector<double> rms_z_scores_;
  // Sums over the standardised rows of ordinary norm, and over their coordinates along the axes.
  size_t summed_row_count_ = 0;
  std::vector<float> row_sum_;
  double row_energy_ = 0;
  CoordinateSums coordinate_sums_;
  // Standardised rows that are not yet in `coordinate_sums_`. Projecting several rows together
  // reads the axes once.
  std::vector<float> pending_rows_;
};

}  // namespace slideaug
