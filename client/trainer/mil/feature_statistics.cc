#include "client/trainer/mil/feature_statistics.h"

#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <array>
#include <cmath>
#include <ranges>
#include <vector>

#include "absl/strings/escaping.h"
#include "core/base/array.h"
#include "core/ops/noise.h"
#include "core/runtime/aten.h"

namespace slideaug::trainer {

namespace {

constexpr int64_t kAxisCount = FeatureDistribution::kAxisCount;
constexpr int kPowerIterationCount = 6;
// The estimate uses the rows whose norms are within this factor of the median.
constexpr double kTrimmingFactor = 2;

// Randomized subspace iteration, whose cost is linear in the width. The axes are in no order.
at::Tensor ComputeLeadingAxes(const at::Tensor& rows) {
  at::Tensor axes = at::randn({rows.size(1), kAxisCount}, CreateSeededGenerator(c10::kCPU, 0));
  for (int i = 0; i < kPowerIterationCount; ++i)
    axes = std::get<0>(at::linalg_qr(rows.t().mm(rows.mm(axes))));
  return axes.contiguous();
}

// `bags` are standardized. DistributionCheck measures the variation within a bag, so this does too.
// It fits the axes to other bags, since those of a small sample explain even isotropic noise.
double EstimateExplainedFraction(std::span<const at::Tensor> bags) {
  std::array<std::vector<at::Tensor>, 2> halves;
  for (const auto& [bag_index, rows] : std::views::enumerate(bags))
    halves[bag_index % 2].push_back(bag_index % 2 == 0 ? rows : rows - rows.mean(0));
  if (halves[1].empty()) return 0;
  const at::Tensor variation = at::cat(halves[1]);
  const auto energy = variation.square().sum().item<double>();
  const at::Tensor coordinates = variation.mm(ComputeLeadingAxes(at::cat(halves[0])));
  return energy > 0 ? coordinates.square().sum().item<double>() / energy : 0;
}

}  // namespace

at::Tensor ComputeRowNorms(const at::Tensor& rows) {
  return at::linalg_vector_norm(rows, 2, at::IntArrayRef{1});
}

std::optional<FeatureStatistics> FeatureStatistics::Estimate(std::span<const at::Tensor> bags) {
  const at::Tensor norms = ComputeRowNorms(at::cat(at::TensorList(bags.data(), bags.size())));
  const at::Tensor valid_norms = norms.masked_select(norms.isfinite().logical_and(norms > 0));
  if (valid_norms.numel() == 0) return std::nullopt;
  std::vector<at::Tensor> typical_bags;
  for (const at::Tensor median_norm = valid_norms.median(); const at::Tensor& rows : bags) {
    const at::Tensor log_ratios = (ComputeRowNorms(rows) / median_norm).log();
    const at::Tensor row_indices = (log_ratios.abs() < std::log(kTrimmingFactor)).nonzero();
    if (row_indices.numel() > 0)
      typical_bags.push_back(rows.index_select(0, row_indices.flatten()));
  }
  const at::Tensor typical_rows = at::cat(typical_bags);
  const int64_t width = typical_rows.size(1);
  FeatureStatistics statistics = {.mean = typical_rows.mean(0),
                                  .axes = at::zeros({width, kAxisCount}),
                                  .variance_fractions = at::zeros({kAxisCount})};
  const at::Tensor variance = (typical_rows - statistics.mean).square().mean(0);
  const at::Tensor min_deviation = variance.mean().sqrt() * kMinRelativeScale;
  statistics.deviation = variance.sqrt().maximum(min_deviation);
  if (width < kAxisCount || min_deviation.item<double>() == 0) return statistics;
  for (at::Tensor& rows : typical_bags) rows = (rows - statistics.mean) / statistics.deviation;
  statistics.axes = ComputeLeadingAxes(at::cat(typical_bags));
  statistics.variance_fractions.fill_(EstimateExplainedFraction(typical_bags) / kAxisCount);
  return statistics;
}

std::string FeatureStatistics::ToString() const {
  const at::Tensor values = at::cat({mean, deviation, axes.flatten(), variance_fractions});
  return absl::Base64Escape({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

std::optional<FeatureStatistics> FeatureStatistics::FromString(std::string_view text,
                                                               int64_t width) {
  std::string bytes;
  if (!absl::Base64Unescape(text, &bytes) ||
      bytes.size() != ((2 + kAxisCount) * width + kAxisCount) * sizeof(float))
    return std::nullopt;
  const std::vector<at::Tensor> parts =
      at::tensor(ToFloats(DType::kFloat32, bytes))
          .split_with_sizes({width, width, width * kAxisCount, kAxisCount});
  return FeatureStatistics{parts[0], parts[1], parts[2].view({width, kAxisCount}), parts[3]};
}

FeatureDistribution FeatureStatistics::ToDistribution() const {
  FeatureDistribution distribution(GetFloats(mean), GetFloats(deviation));
  distribution.SetPrincipalAxes(GetFloats(axes), GetFloats(variance_fractions));
  return distribution;
}

}  // namespace slideaug::trainer
