#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/bags/bag.h"

// Decides whether tiles that were encoded again reproduce the rows of an existing bag.
//
// No fixed cosine similarity separates a resampling filter from a wrong crop: the crop gives 0.95
// with one encoder and 0.995 with another. Errors are therefore relative to the change that
// kControlView, a known wrong crop, makes to the same tiles with the same encoder.

namespace slideaug {

// The central 224 of 256 pixels.
inline constexpr std::string_view kControlView = "warp@angle=0@zoom=1.143";
inline constexpr int64_t kCheckedTileCount = 16;

// One tile, and the row of the existing bag that is nearest to it. Searching for that row needs no
// correspondence between tiles and rows, which a bag of tile files does not record.
struct TileMatch {
  double distance = 0;
  double cosine = 0;
  double norm_ratio = 0;  // The row's norm divided by the tile's.
};

// Matches at most kCheckedTileCount evenly spaced rows of `sample`. Fails if the widths differ.
absl::StatusOr<std::vector<TileMatch>> MatchTiles(const Bag& sample, const Bag& existing_bag);

// Returns the distance of each tile from its first view, which must be kControlView.
absl::StatusOr<std::vector<double>> ComputeControlDistances(const Bag& sample);

// `values` must not be empty.
double ComputeMedian(std::vector<double> values);

// The medians of several tiles.
struct FeatureComparison {
  // `matches` must not be empty.
  static FeatureComparison FromMatches(std::span<const TileMatch> matches, double control_distance);

  std::string ToString() const;
  std::string DescribeLikelyCauses() const;

  double relative_error = 0;
  double cosine = 0;
  double norm_ratio = 0;
};

}  // namespace slideaug
