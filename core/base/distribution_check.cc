#include "core/base/distribution_check.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "absl/strings/str_format.h"
#include "core/base/cpu_clones.h"

namespace slideaug {
namespace {

constexpr double kMaxNormRatio = 2;
constexpr double kMaxMedianZScore = 4;
constexpr double kMinAxisAlignment = 0.06;
constexpr double kMaxRowNormRatio = 1000;
// Fewer rows could all be unusual tiles, so only their norm is tested, against this wider limit.
// The same applies to an approximate reference.
constexpr size_t kMinRowCount = 8;
constexpr double kMaxSmallBagNormRatio = 10;
// Below either of these, the alignment of a matching bag could fall under its limit by chance.
constexpr size_t kMinAlignmentWidth = 128;
constexpr double kMinExplainedFractionAboveChance = 0.25;
// Keeps a feature that is almost always zero from dominating the z-scores.
constexpr double kMinRelativeDeviation = 0.05;
constexpr size_t kProjectedRowCount = 4;

using Coordinates = std::array<float, FeatureDistribution::kAxisCount>;

// Independent partial sums let the compiler vectorise the loop.
SLIDEAUG_CPU_CLONES double ComputeSquaredNorm(std::span<const float> values) {
  std::array<double, 16> sums{};
  for (; values.size() >= sums.size(); values = values.subspan(sums.size())) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += double{values[i]} * values[i];
  }
  for (const double value : values) sums[0] += value * value;
  return std::reduce(sums.begin(), sums.end());
}

SLIDEAUG_CPU_CLONES void StandardizeRow(std::span<const float> row, const float* mean,
                                        const float* inverse_deviation, float* __restrict output) {
  for (size_t i = 0; i < row.size(); ++i) output[i] = (row[i] - mean[i]) * inverse_deviation[i];
}

// `rows` is (kProjectedRowCount, D).
SLIDEAUG_CPU_CLONES std::array<Coordinates, kProjectedRowCount> ProjectRows(
    const float* rows, std::span<const Coordinates> axes) {
  // Vectors of this size keep every sum in a register.
  using Vector = float __attribute__((vector_size(sizeof(Coordinates) / 2)));
  Vector sums[kProjectedRowCount][2] = {};  // NOLINT(modernize-avoid-c-arrays)
  for (size_t feature = 0; feature < axes.size(); ++feature) {
    for (size_t half = 0; half < 2; ++half) {
      Vector components;
      std::memcpy(&components, &axes[feature][half * axes[feature].size() / 2], sizeof(Vector));
      for (size_t row_index = 0; row_index < kProjectedRowCount; ++row_index)
        sums[row_index][half] += components * rows[row_index * axes.size() + feature];
    }
  }
  return std::bit_cast<std::array<Coordinates, kProjectedRowCount>>(sums);
}

double ComputeQuantile(std::vector<double> values, double fraction) {
  const auto position =
      values.begin() + static_cast<int64_t>(fraction * static_cast<double>(values.size()));
  std::ranges::nth_element(values, position);
  return *position;
}

// The fraction of the variance that any kAxisCount directions explain on average.
double GetChanceFraction(size_t width) {
  return double{FeatureDistribution::kAxisCount} / static_cast<double>(width);
}

}  // namespace

FeatureDistribution::FeatureDistribution(std::span<const float> mean,
                                         std::span<const float> deviation)
    : mean_(mean.begin(), mean.end()) {
  const double total_variance = ComputeSquaredNorm(deviation);
  expected_norm_ = std::sqrt(ComputeSquaredNorm(mean) + total_variance);
  const double min_deviation =
      kMinRelativeDeviation * std::sqrt(total_variance / static_cast<double>(mean.size()));
  for (const double value : deviation)
    inverse_deviation_.push_back(value > 0 ? static_cast<float>(1 / std::max(value, min_deviation))
                                           : 0);
}

void FeatureDistribution::SetPrincipalAxes(std::span<const float> axes,
                                           std::span<const float> variance_fractions) {
  if (mean_.size() < kMinAlignmentWidth || variance_fractions.size() < kAxisCount) return;
  explained_fraction_ =
      std::reduce(variance_fractions.begin(), variance_fractions.begin() + kAxisCount, 0.0);
  if (explained_fraction_ - GetChanceFraction(mean_.size()) < kMinExplainedFractionAboveChance)
    return;
  axes_.resize(mean_.size());
  for (size_t feature = 0; feature < axes_.size(); ++feature) {
    std::ranges::copy(axes.subspan(feature * variance_fractions.size(), kAxisCount),
                      axes_[feature].begin());
  }
}

double FeatureDistribution::ComputeRelativeNorm(std::span<const float> row) const {
  return std::sqrt(ComputeSquaredNorm(row)) / expected_norm_;
}

bool FeatureDistribution::IsExtremeRow(std::span<const float> row) const {
  return ComputeRelativeNorm(row) > kMaxRowNormRatio;
}

DistributionCheck::DistributionCheck(const FeatureDistribution& reference)
    : reference_(reference),
      row_sum_(reference.mean_.size()),
      pending_rows_(kProjectedRowCount * reference.mean_.size()) {}

void DistributionCheck::AddRow(std::span<const float> row) {
  const double relative_norm = reference_.ComputeRelativeNorm(row);
  if (relative_norm == 0 || !std::isfinite(relative_norm)) return;
  const std::span z_scores(&pending_rows_[summed_row_count_ % kProjectedRowCount * row.size()],
                           row.size());
  StandardizeRow(row, reference_.mean_.data(), reference_.inverse_deviation_.data(),
                 z_scores.data());
  const double energy = ComputeSquaredNorm(z_scores);
  relative_norms_.push_back(relative_norm);
  rms_z_scores_.push_back(std::sqrt(energy / static_cast<double>(row.size())));

  // An outlier would dominate the sums.
  if (reference_.axes_.empty() || rms_z_scores_.back() > kMaxMedianZScore) return;
  std::ranges::transform(row_sum_, z_scores, row_sum_.begin(), std::plus());
  row_energy_ += energy;
  if (++summed_row_count_ % kProjectedRowCount == 0)
    coordinate_sums_ = AddPendingRows(kProjectedRowCount);
}

DistributionCheck::CoordinateSums DistributionCheck::AddPendingRows(size_t row_count) const {
  CoordinateSums sums = coordinate_sums_;
  const auto all_coordinates = ProjectRows(pending_rows_.data(), reference_.axes_);
  for (const Coordinates& coordinates : std::span(all_coordinates).first(row_count)) {
    std::ranges::transform(sums.sum, coordinates, sums.sum.begin(), std::plus());
    sums.energy += ComputeSquaredNorm(coordinates);
  }
  return sums;
}

// A hospital shifts all rows of a slide alike, so this uses their variation around their own mean.
double DistributionCheck::ComputeAxisAlignment() const {
  if (summed_row_count_ < kMinRowCount) return 1;
  const auto row_count = static_cast<double>(summed_row_count_);
  const double variation = row_energy_ - ComputeSquaredNorm(row_sum_) / row_count;
  if (variation < 0.01 * row_energy_) return 1;  // Nearly equal rows show no direction.
  const CoordinateSums sums = AddPendingRows(summed_row_count_ % kProjectedRowCount);
  const double axis_variation = sums.energy - ComputeSquaredNorm(sums.sum) / row_count;
  const double chance_fraction = GetChanceFraction(row_sum_.size());
  return (axis_variation / variation - chance_fraction) /
         (reference_.explained_fraction_ - chance_fraction);
}

absl::Status DistributionCheck::GetStatus() const {
  if (relative_norms_.empty()) return absl::OkStatus();
  const bool tests_only_norm = reference_.is_approximate_ || relative_norms_.size() < kMinRowCount;
  const double max_norm = tests_only_norm ? kMaxSmallBagNormRatio : kMaxNormRatio;
  // Three quarters of the rows must be outside the limit, because sparse rows' norms vary widely.
  if (ComputeQuantile(relative_norms_, 0.25) > max_norm ||
      ComputeQuantile(relative_norms_, 0.75) < 1 / max_norm) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the rows' median norm is %.2g times that of the training features, so they were "
        "normalised differently or come from another encoder",
        ComputeQuantile(relative_norms_, 0.5)));
  }
  if (const double z_score = ComputeQuantile(rms_z_scores_, 0.5);
      !tests_only_norm && z_score > kMaxMedianZScore) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the features are typically %.2g standard deviations from the training features' means, so "
        "they come from another encoder",
        z_score));
  }
  if (ComputeAxisAlignment() < kMinAxisAlignment) {
    return absl::InvalidArgumentError(
        "the rows vary in other directions than the training features do, so they come from "
        "another "
        "encoder");
  }
  return absl::OkStatus();
}

}  // namespace slideaug
