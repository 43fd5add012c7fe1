#include "core/transforms/views/geometry.h"

#include <algorithm>
#include <numbers>

#include "core/base/cpu_clones.h"
#include "core/transforms/views/filter.h"

namespace slideaug {
namespace {

// The displacement field's smoothing and scale, as fractions of the short side.
constexpr double kElasticSigma = 0.06;
constexpr double kElasticAlpha = 2;
// The noise is sampled on a grid with this many cells along the short side, since the smoothing
// removes any finer detail.
constexpr int kElasticGridSize = 48;

int CountShortSideCells(ImageSize size) {
  return std::min({size.width, size.height, kElasticGridSize});
}

// Smooths the columns of `cells`, and transposes the result.
SLIDEAUG_CPU_CLONES std::vector<Displacement> SmoothAndTranspose(
    std::span<const Displacement> cells, int row_count, const ElasticSmoothing& smoothing) {
  const size_t column_count = cells.size() / row_count;
  std::vector<Displacement> result(cells.size());
  std::vector<Displacement> sums(column_count);
  for (int row = 0; row < row_count; ++row) {
    std::ranges::fill(sums, Displacement());
    for (int offset = -smoothing.radius; offset <= smoothing.radius; ++offset) {
      const float weight = smoothing.GetWeight(offset);
      const Displacement* source =
          &cells[ElasticSmoothing::ReflectCell(row + offset, row_count) * column_count];
      for (size_t column = 0; column < column_count; ++column)
        sums[column] = sums[column].AddScaled(source[column], weight);
    }
    for (size_t column = 0; column < column_count; ++column)
      result[column * row_count + row] = sums[column];
  }
  return result;
}

}  // namespace

AffineMap AffineMap::FromAngleAndZoom(ImageSize size, float angle_degrees, float zoom) {
  const double angle = angle_degrees * (std::numbers::pi / 180);
  const double cosine = std::cos(angle) / zoom;
  const double sine = std::sin(angle) / zoom;
  const double centre_x = (size.width - 1) / 2.0;
  const double centre_y = (size.height - 1) / 2.0;
  return {{cosine, -sine, centre_x - cosine * centre_x + sine * centre_y},
          {sine, cosine, centre_y - sine * centre_x - cosine * centre_y}};
}

AffineMap AffineMap::FromDisplacements(ImageSize size, std::span<const float, 6> displacements) {
  // The points are rounded to float32, which is part of the seed contract.
  const auto short_side = static_cast<float>(std::min(size.width, size.height));
  const auto place_points = [&](int length, Float3 signs) {
    const float centre = static_cast<float>(length - 1) / 2;
    return Float3{centre, centre, centre} + signs * (short_side / 3);
  };
  const auto displace_points = [&](Float3 points, int axis) {
    const Float3 offsets{displacements[axis], displacements[2 + axis], displacements[4 + axis]};
    return (points + offsets * short_side).Cast<double>();
  };
  const Float3 source_x = place_points(size.width, {1, 1, -1});
  const Float3 source_y = place_points(size.height, {1, -1, -1});
  // Each column is a displaced point.
  const Matrix3<double> targets{
      displace_points(source_x, 0), displace_points(source_y, 1), {1, 1, 1}};
  const Matrix3<double> cofactors = targets.ComputeCofactors();
  const double scale = 1 / targets.x.Dot(cofactors.x);
  return {cofactors * source_x.Cast<double>() * scale, cofactors * source_y.Cast<double>() * scale};
}

ElasticGrid ElasticGrid::FromImageSize(ImageSize size) {
  const double cell_side =
      static_cast<double>(std::min(size.width, size.height)) / CountShortSideCells(size);
  const auto create_axis = [&](int length) {
    const double cell_count = std::rint(length / cell_side);
    return LinearAxis{static_cast<int>(cell_count), static_cast<float>(cell_count / length)};
  };
  // Averaging per-pixel noise over a cell would reduce its amplitude by a factor of `cell_side`.
  return {create_axis(size.width), create_axis(size.height),
          static_cast<float>(kElasticAlpha * CountShortSideCells(size))};
}

ElasticSmoothing ElasticGrid::CreateSmoothing(ImageSize size) {
  const double sigma = kElasticSigma * CountShortSideCells(size);
  const std::vector<double> weights = ComputeGaussianWeights(sigma, /*radius_in_sigmas=*/4);
  ElasticSmoothing smoothing{.radius = static_cast<int>(weights.size() / 2)};
  std::ranges::copy(weights, smoothing.weights);
  return smoothing;
}

std::vector<Displacement> CreateElasticField(ImageSize size, uint64_t seed) {
  const ElasticGrid grid = ElasticGrid::FromImageSize(size);
  const ElasticSmoothing smoothing = ElasticGrid::CreateSmoothing(size);
  std::vector<Displacement> noise(grid.GetCellCount());
  grid.GenerateNoise(seed, noise.data());
  return SmoothAndTranspose(SmoothAndTranspose(noise, grid.rows.cell_count, smoothing),
                            grid.columns.cell_count, smoothing);
}

}  // namespace slideaug
