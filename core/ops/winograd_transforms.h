#pragma once

// Winograd's F(m, 3) along one axis: m outputs of a three-tap filter from m + 2 multiplications.
// The interpolation points are 0, 1, -1, 2, -2, for m = 6 also 1/2 and -1/2, and infinity. The
// symbols follow Lavin and Gray (2016): TransformInput computes B^T d and TransformOutput computes
// A^T m.

#include <array>

#include "core/base/host_device.h"

namespace slideaug {

// A SIMD vector with eight channels of one pixel.
using Lanes = float __attribute__((vector_size(32)));

struct Winograd4 {
  static constexpr int kOutputCount = 4;
  static constexpr int kPointCount = 6;
  // The filter transform G as (point, tap), multiplied by kFilterDivisor.
  static constexpr std::array<double, 18> kFilterTransform = {6, 0, 0, -4, -4, -4, -4, 4, -4,
                                                              1, 2, 4, 1,  -2, 4,  0,  0, 24};
  static constexpr double kFilterDivisor = 24;
  using Points = std::array<Lanes, kPointCount>;
  using Outputs = std::array<Lanes, kOutputCount>;

  static SLIDEAUG_HOST_DEVICE Points TransformInput(const Points& d) {
    const Lanes a = d[4] - 4 * d[2];
    const Lanes b = d[3] - 4 * d[1];
    const Lanes c = d[4] - d[2];
    const Lanes e = 2 * (d[3] - d[1]);
    return {4 * (d[0] - d[2]) + c, a + b, a - b, c + e, c - e, (d[5] - d[3]) - 2 * e};
  }

  static SLIDEAUG_HOST_DEVICE Outputs TransformOutput(const Points& m) {
    const Lanes a = m[1] + m[2];
    const Lanes b = m[1] - m[2];
    const Lanes c = m[3] + m[4];
    const Lanes d = m[3] - m[4];
    return {m[0] + a + c, b + 2 * d, a + 4 * c, b + 8 * d + m[5]};
  }
};

struct Winograd6 {
  static constexpr int kOutputCount = 6;
  static constexpr int kPointCount = 8;
  static constexpr std::array<double, 24> kFilterTransform = {
      180, 0, 0, -40, -40, -40, -40, 40, -40, 2, 4, 8, 2, -4, 8, 4, 2, 1, 4, -2, 1, 0, 0, 180};
  static constexpr double kFilterDivisor = 180;
  using Points = std::array<Lanes, kPointCount>;
  using Outputs = std::array<Lanes, kOutputCount>;

  static SLIDEAUG_HOST_DEVICE Points TransformInput(const Points& d) {
    const Lanes a = d[2] + d[6] - 4.25F * d[4];
    const Lanes b = d[1] + d[5] - 4.25F * d[3];
    const Lanes c = d[6] + 0.25F * d[2] - 1.25F * d[4];
    const Lanes e = 0.5F * d[1] - 2.5F * d[3] + 2 * d[5];
    const Lanes f = d[6] + 4 * (d[2] - 1.25F * d[4]);
    const Lanes g = 2 * d[1] - 2.5F * d[3] + 0.5F * d[5];
    const Lanes first = d[0] - d[6] + 5.25F * (d[4] - d[2]);
    const Lanes last = d[7] - d[1] + 5.25F * (d[3] - d[5]);
    return {first, a + b, a - b, c + e, c - e, f + g, f - g, last};
  }

  static SLIDEAUG_HOST_DEVICE Outputs TransformOutput(const Points& m) {
    const Lanes a = m[1] + m[2];
    const Lanes b = m[1] - m[2];
    const Lanes c = m[3] + m[4];
    const Lanes d = m[3] - m[4];
    const Lanes e = m[5] + m[6];
    const Lanes f = m[5] - m[6];
    return {m[0] + a + c + 32 * e, b + 2 * d + 16 * f, a + 4 * c + 8 * e,
            b + 8 * d + 4 * f,     a + 16 * c + 2 * e, m[7] + b + 32 * d + f};
  }
};

}  // namespace slideaug
