#include "cli/feature_check.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <ranges>

#include "absl/strings/str_format.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

// No difference in preprocessing changed the norm by this factor.
constexpr double kMaxNormRatio = 1.5;

using Row = std::span<const float>;

double ComputeDistance(Row first, Row second) {
  return std::sqrt(std::transform_reduce(first.begin(), first.end(), second.begin(), 0.0F,
                                         std::plus(),
                                         [](float a, float b) { return (a - b) * (a - b); }));
}

double ComputeDotProduct(Row first, Row second) {
  return std::transform_reduce(first.begin(), first.end(), second.begin(), 0.0);
}

// Replaces `match` if `row` is nearer to `tile`. A row that is not finite never is.
void UpdateMatch(Row tile, Row row, TileMatch& match) {
  const double distance = ComputeDistance(tile, row);
  if (!std::isless(distance, match.distance)) return;
  const auto compute_norm = [](Row values) {
    return std::max<double>(std::sqrt(ComputeDotProduct(values, values)),
                            std::numeric_limits<float>::min());
  };
  const double tile_norm = compute_norm(tile);
  const double row_norm = compute_norm(row);
  match = {.distance = distance,
           .cosine = ComputeDotProduct(tile, row) / (tile_norm * row_norm),
           .norm_ratio = row_norm / tile_norm};
}

// Reads at most kCheckedTileCount evenly spaced rows.
absl::StatusOr<std::vector<float>> ReadSpacedRows(const StoredArray& array) {
  std::vector<int64_t> row_indices(std::min(kCheckedTileCount, array.row_count()));
  for (int64_t index = 0; index < std::ssize(row_indices); ++index)
    row_indices[index] = index * array.row_count() / std::ssize(row_indices);
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, array.ReadRows(row_indices));
  return ToFloats(array.dtype, bytes);
}

auto SplitIntoRows(Row values, int64_t width) { return values | std::views::chunk(width); }

}  // namespace

absl::StatusOr<std::vector<TileMatch>> MatchTiles(const Bag& sample, const Bag& existing_bag) {
  const int64_t width = sample.width();
  if (existing_bag.width() != width) {
    return MakeInvalidArgumentError(existing_bag.source_path.string(), ": the bag has ",
                                    existing_bag.width(), " features per row, but the encoder '",
                                    sample.encoder, "' gives ", width,
                                    "; set --encoder to the encoder that produced the bag");
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> tiles, ReadSpacedRows(sample.features));
  std::vector<TileMatch> matches(tiles.size() / width,
                                 {.distance = std::numeric_limits<double>::infinity()});
  const StoredArray& features = existing_bag.features;
  ABSL_RETURN_IF_ERROR(
      features.bytes.ForEachBlock(features.row_bytes(), [&](std::string_view block) {
        const std::vector<float> rows = ToFloats(features.dtype, block);
        for (const Row row : SplitIntoRows(rows, width)) {
          for (auto [tile, match] : std::views::zip(SplitIntoRows(tiles, width), matches))
            UpdateMatch(tile, row, match);
        }
        return absl::OkStatus();
      }));
  return matches;
}

absl::StatusOr<std::vector<double>> ComputeControlDistances(const Bag& sample) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> tiles, ReadSpacedRows(sample.features));
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> controls,
                        ReadSpacedRows(sample.views.at(0).features));
  return std::views::zip_transform(ComputeDistance, SplitIntoRows(tiles, sample.width()),
                                   SplitIntoRows(controls, sample.width())) |
         std::ranges::to<std::vector>();
}

double ComputeMedian(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

FeatureComparison FeatureComparison::FromMatches(std::span<const TileMatch> matches,
                                                 double control_distance) {
  const auto compute_median = [&](double TileMatch::* field) {
    return ComputeMedian({std::from_range, matches | std::views::transform(field)});
  };
  const double distance = compute_median(&TileMatch::distance);
  return {.relative_error = distance == 0 ? 0 : distance / control_distance,
          .cosine = compute_median(&TileMatch::cosine),
          .norm_ratio = compute_median(&TileMatch::norm_ratio)};
}

std::string FeatureComparison::ToString() const {
  return absl::StrFormat("relative error %.2f, cosine similarity %.4f", relative_error, cosine);
}

std::string FeatureComparison::DescribeLikelyCauses() const {
  if (norm_ratio > kMaxNormRatio || norm_ratio < 1 / kMaxNormRatio) {
    return absl::StrFormat(
        "The stored rows have %.3g times the norm of the encoder's, so they are from other weights "
        "(--encoder) or were normalised after encoding",
        norm_ratio);
  }
  return "Likely causes: other weights (--encoder), another crop or input size (--input-size), "
         "another pixel normalisation (--mean, --std), another tile size or magnification "
         "(--coords, --slide-mpp), or tiles that were stain-normalised or cached as JPEG";
}

}  // namespace slideaug
