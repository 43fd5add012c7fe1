#include "cli/tile_size_inference.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <utility>

namespace slideaug {
namespace {

constexpr int kDefaultClamTileSide = 256;
// A level is used if a tile has at least this many of its pixels on a side.
constexpr double kMinTileSide = 223;

// Counts the distances between the corners that share their first coordinate. Each tissue contour
// has its own grid, so other corners are not comparable.
void CountSteps(std::vector<std::pair<int64_t, int64_t>> corners,
                std::map<int64_t, int64_t>& count_by_step) {
  std::ranges::sort(corners);
  for (const auto& [first, second] : corners | std::views::pairwise) {
    if (first.first == second.first && first != second)
      ++count_by_step[second.second - first.second];
  }
}

}  // namespace

TileGrid InferTileGrid(std::vector<Point> corners, std::span<const double> downsamples) {
  std::map<int64_t, int64_t> count_by_step;
  for (const bool is_transposed : {false, true}) {
    const auto to_pair = [&](Point corner) {
      return is_transposed ? std::pair(corner.y, corner.x) : std::pair(corner.x, corner.y);
    };
    CountSteps({std::from_range, corners | std::views::transform(to_pair)}, count_by_step);
  }
  const auto counts = count_by_step | std::views::values;
  const int64_t span =
      counts.empty() ? kDefaultClamTileSide : std::ranges::max_element(counts).base()->first;
  // The coarsest level that is not below the input size of an encoder is the likeliest.
  auto side = static_cast<double>(span);
  for (const double downsample : downsamples) {
    if (const double level_side = static_cast<double>(span) / downsample;
        level_side >= kMinTileSide)
      side = level_side;
  }
  return {.side = static_cast<int>(std::min<int64_t>(std::llround(side), kMaxTileSide)),
          .span = span,
          .corners = std::move(corners)};
}

}  // namespace slideaug
