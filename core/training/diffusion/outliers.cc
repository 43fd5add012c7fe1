#include "core/training/diffusion/outliers.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/base/distribution_check.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

constexpr int64_t kReferenceRowCount = 4096;
constexpr int64_t kRowsPerBlock = 4096;
// The reference excludes rows whose norm differs from the median by more than this factor.
constexpr double kMaxReferenceNormRatio = 4;
// In units of the reference's root-mean-square distance from its mean.
constexpr double kMaxRowDistance = 30;
// A lower bound on that unit, relative to the mean's norm, so that a row of zeros is never extreme.
constexpr double kMinRelativeSpread = 0.05;

constexpr std::string_view kOverrideRemedy =
    ", or pass --skip-distribution-check to train on it anyway";

std::span<const float> AsSpan(const at::Tensor& values) {
  return {values.data_ptr<float>(), static_cast<size_t>(values.numel())};
}

// Returns at most `row_count` evenly spaced rows of the original view.
at::Tensor SelectSpacedRows(const SampledBag& bag, int64_t row_count) {
  const int64_t stride = (bag.features.size(0) + row_count - 1) / row_count;
  return bag.features.select(1, 0).slice(0, 0, std::nullopt, stride).contiguous();
}

// Returns float64 rows of typical norm, which outliers therefore cannot affect. The result is empty
// if all candidates are zero.
at::Tensor SelectReferenceRows(std::span<const SampledBag> bags) {
  const int64_t rows_per_bag = std::max<int64_t>(1, kReferenceRowCount / std::ssize(bags));
  std::vector<at::Tensor> parts;
  for (const SampledBag& bag : bags) parts.push_back(SelectSpacedRows(bag, rows_per_bag));
  const at::Tensor rows = at::cat(parts).to(at::kDouble);
  const at::Tensor norms = rows.norm(2, 1);
  // If all norms are zero, the median is NaN, and no row is selected.
  const at::Tensor median_norm = norms.masked_select(norms > 0).median();
  return rows.index({(norms / median_norm).log().abs() <= std::log(kMaxReferenceNormRatio)});
}

absl::Status ValidateBagDistribution(const SampledBag& bag, const FeatureDistribution& reference) {
  DistributionCheck check(reference);
  for (const at::Tensor& row : SelectSpacedRows(bag, DistributionCheck::kSampleRowCount).unbind())
    check.AddRow(AsSpan(row));
  absl::Status status = check.GetStatus();
  if (status.ok()) return status;
  return MakeInvalidArgumentError(bag.path.string(),
                                  ": differs from the other bags: ", status.message(),
                                  "; remove the bag", kOverrideRemedy);
}

absl::Status ValidateRowDistances(const SampledBag& bag, const at::Tensor& mean, double spread) {
  std::vector<at::Tensor> blocks = bag.features.flatten(0, 1).split(kRowsPerBlock);
  for (at::Tensor& block : blocks) block = block.to(at::kDouble).sub_(mean).norm(2, 1);
  const auto [distance, row_index] = at::cat(blocks).max(0);
  const double relative_distance = distance.item<double>() / spread;
  if (relative_distance <= kMaxRowDistance) return absl::OkStatus();
  const int64_t view_count = bag.features.size(1);
  const auto index = row_index.item<int64_t>();
  return MakeInvalidArgumentError(
      absl::StrFormat("%s: row %d%s is %.2g times as far from the mean row as a typical row, so it "
                      "would distort the model; remove the row or the bag",
                      bag.path.string(), bag.tile_indices[index / view_count].item<int64_t>(),
                      index % view_count == 0 ? "" : " of a view", relative_distance),
      kOverrideRemedy);
}

}  // namespace

absl::Status ValidateNoOutliers(std::span<const SampledBag> bags) {
  const at::Tensor reference_rows = SelectReferenceRows(bags);
  if (reference_rows.numel() == 0) return absl::OkStatus();
  const at::Tensor mean = reference_rows.mean(0);
  const at::Tensor deviation = reference_rows.std(0, /*unbiased=*/false);
  const FeatureDistribution reference(AsSpan(mean.to(at::kFloat)),
                                      AsSpan(deviation.to(at::kFloat)));
  const double spread =
      std::max(deviation.norm().item<double>(), kMinRelativeSpread * mean.norm().item<double>());
  for (const SampledBag& bag : bags) {
    ABSL_RETURN_IF_ERROR(ValidateBagDistribution(bag, reference));
    ABSL_RETURN_IF_ERROR(ValidateRowDistances(bag, mean, spread));
  }
  return absl::OkStatus();
}

}  // namespace slideaug
