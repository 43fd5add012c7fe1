#pragma once

#include <span>
#include <vector>

#include "core/transforms/pixels/pixel_math.h"
#include "core/transforms/views/rotation.h"

// The coordinate maps of the warping views, from an output pixel to its source position. Lengths
// are fractions of the image's short side.

namespace slideaug {

// Source positions are in units of 1/32 pixel. That rounding is part of the seed contract.
inline constexpr int kSubpixelBitCount = 5;
inline constexpr int kSubpixelCount = 1 << kSubpixelBitCount;
// Keeps the fixed-point coordinates of every map within 32 bits.
inline constexpr int kMaxWarpedSide = 32766;

// A source position is the sum of a column term and a row term, each with kExtraBitCount more
// fractional bits than the result.
struct AffineMap {
  static constexpr int kExtraBitCount = 5;

  // Rotates anticlockwise about the centre by `angle_degrees`, and magnifies by `zoom`.
  static AffineMap FromAngleAndZoom(ImageSize size, float angle_degrees, float zoom);

  // Displaces three control points: bottom right, top right and top left, each offset from the
  // centre by a third of the short side on both axes. `displacements` holds (x, y) for each point.
  static AffineMap FromDisplacements(ImageSize size, std::span<const float, 6> displacements);

  SLIDEAUG_HOST_DEVICE PixelPosition GetColumnTerm(int x) const {
    return {RoundTerm(source_x.x * x), RoundTerm(source_y.x * x)};
  }
  SLIDEAUG_HOST_DEVICE PixelPosition GetRowTerm(int y) const {
    return {RoundTerm(source_x.y * y + source_x.z), RoundTerm(source_y.y * y + source_y.z)};
  }
  SLIDEAUG_HOST_DEVICE PixelPosition GetSource(PixelPosition pixel) const {
    const PixelPosition column = GetColumnTerm(pixel.x);
    const PixelPosition row = GetRowTerm(pixel.y);
    return {AddTerms(column.x, row.x), AddTerms(column.y, row.y)};
  }
  static SLIDEAUG_HOST_DEVICE int AddTerms(int column_term, int row_term) {
    return (column_term + row_term + (1 << (kExtraBitCount - 1))) >> kExtraBitCount;
  }
  static SLIDEAUG_HOST_DEVICE int RoundTerm(double pixels) {
    return static_cast<int>(rint(pixels * (kSubpixelCount << kExtraBitCount)));
  }

  Double3 source_x, source_y;  // The coefficients of x, y and 1.
};

struct Displacement {
  SLIDEAUG_HOST_DEVICE Displacement AddScaled(Displacement other, float weight) const {
    return {x + weight * other.x, y + weight * other.y};
  }

  float x, y;  // In pixels.
};

// Linear interpolation from cells to pixels along one axis, as in cv::resize.
struct LinearAxis {
  struct Taps {
    int first, second;
    float fraction;  // The weight of the second cell.

    template <typename T>
    SLIDEAUG_HOST_DEVICE T Interpolate(T first_value, T second_value) const {
      return first_value + (second_value - first_value) * fraction;
    }
  };

  SLIDEAUG_HOST_DEVICE Taps GetTaps(int pixel_index) const {
    const float position =
        ClampToRange((static_cast<float>(pixel_index) + 0.5F) * cells_per_pixel - 0.5F, 0.F,
                     static_cast<float>(cell_count - 1));
    const auto first = static_cast<int>(position);
    return {first, SelectMin(first + 1, cell_count - 1), position - static_cast<float>(first)};
  }

  int cell_count;
  float cells_per_pixel;
};

// A Gaussian filter over cells, whose border is reflected with the edge cell repeated.
struct ElasticSmoothing {
  static constexpr int kMaxRadius = 12;

  static SLIDEAUG_HOST_DEVICE int ReflectCell(int index, int cell_count) {
    return ReflectCoordinate(2 * index + 1, 2 * cell_count) / 2;
  }
  SLIDEAUG_HOST_DEVICE float GetWeight(int offset) const { return weights[offset + radius]; }

  int radius;
  float weights[2 * kMaxRadius + 1];  // NOLINT(modernize-avoid-c-arrays): device code
};

// A smooth random displacement field (Simard et al., 2003): uniform noise on a grid, which is
// smoothed and then interpolated. Cells are stored in row-major order.
struct ElasticGrid {
  static ElasticGrid FromImageSize(ImageSize size);
  static ElasticSmoothing CreateSmoothing(ImageSize size);

  SLIDEAUG_HOST_DEVICE int GetCellCount() const { return rows.cell_count * columns.cell_count; }

  // Generates the noise of cv::RNG, a multiply-with-carry generator. Part of the seed contract.
  SLIDEAUG_HOST_DEVICE void GenerateNoise(uint64_t state, Displacement* cells) const {
    for (int index = 0; index < GetCellCount(); ++index) {
      const float x = GenerateValue(state);
      cells[index] = {x, GenerateValue(state)};
    }
  }
  SLIDEAUG_HOST_DEVICE float GenerateValue(uint64_t& state) const {
    state = (state & 0xFFFFFFFF) * 4164903690 + (state >> 32);
    return static_cast<float>(static_cast<int32_t>(state)) * (amplitude * 0x1p-31F);
  }

  // Interpolates one row of cells.
  SLIDEAUG_HOST_DEVICE Displacement InterpolateRow(const Displacement* cells, int row,
                                                   LinearAxis::Taps taps) const {
    const Displacement first = cells[row * columns.cell_count + taps.first];
    const Displacement second = cells[row * columns.cell_count + taps.second];
    return {taps.Interpolate(first.x, second.x), taps.Interpolate(first.y, second.y)};
  }

  SLIDEAUG_HOST_DEVICE PixelPosition GetSource(const Displacement* cells,
                                               PixelPosition pixel) const {
    const LinearAxis::Taps taps = rows.GetTaps(pixel.y);
    const Displacement top = InterpolateRow(cells, taps.first, columns.GetTaps(pixel.x));
    const Displacement bottom = InterpolateRow(cells, taps.second, columns.GetTaps(pixel.x));
    return {AddDisplacement(pixel.x, taps.Interpolate(top.x, bottom.x)),
            AddDisplacement(pixel.y, taps.Interpolate(top.y, bottom.y))};
  }
  static SLIDEAUG_HOST_DEVICE int AddDisplacement(int pixel_index, float displacement) {
    return pixel_index * kSubpixelCount + static_cast<int>(rintf(displacement * kSubpixelCount));
  }

  LinearAxis columns, rows;
  float amplitude;
};

// Returns the smoothed cells of ElasticGrid::FromImageSize(size).
std::vector<Displacement> CreateElasticField(ImageSize size, uint64_t seed);

}  // namespace slideaug
