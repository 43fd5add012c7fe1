#pragma once

// Per-pixel arithmetic that the CPU and the GPU share. A level is an 8-bit intensity. Polynomials
// replace the functions of libm, so that the calling loops vectorise.

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/base/host_device.h"

namespace slideaug {

template <typename T>
SLIDEAUG_HOST_DEVICE T SelectMin(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
SLIDEAUG_HOST_DEVICE T SelectMax(T a, T b) {
  return a > b ? a : b;
}

// NaN becomes `low`.
template <typename T>
SLIDEAUG_HOST_DEVICE T ClampToRange(T value, T low, T high) {
  return SelectMin(SelectMax(value, low), high);
}

template <typename T>
struct Vector3 {
  T x, y, z;

  SLIDEAUG_HOST_DEVICE Vector3 operator+(Vector3 b) const { return {x + b.x, y + b.y, z + b.z}; }
  SLIDEAUG_HOST_DEVICE Vector3 operator-(Vector3 b) const { return {x - b.x, y - b.y, z - b.z}; }
  SLIDEAUG_HOST_DEVICE Vector3 operator*(Vector3 b) const { return {x * b.x, y * b.y, z * b.z}; }
  SLIDEAUG_HOST_DEVICE Vector3 operator*(T b) const { return {x * b, y * b, z * b}; }
  SLIDEAUG_HOST_DEVICE T Dot(Vector3 b) const { return x * b.x + y * b.y + z * b.z; }
  SLIDEAUG_HOST_DEVICE Vector3 Cross(Vector3 b) const {
    return {y * b.z - z * b.y, z * b.x - x * b.z, x * b.y - y * b.x};
  }
  SLIDEAUG_HOST_DEVICE T GetMin() const { return SelectMin(x, SelectMin(y, z)); }
  SLIDEAUG_HOST_DEVICE T GetMax() const { return SelectMax(x, SelectMax(y, z)); }
  template <typename U>
  SLIDEAUG_HOST_DEVICE Vector3<U> Cast() const {
    return {static_cast<U>(x), static_cast<U>(y), static_cast<U>(z)};
  }
  template <T (*kFunction)(T)>
  SLIDEAUG_HOST_DEVICE Vector3 Map() const {
    return {kFunction(x), kFunction(y), kFunction(z)};
  }
};

using Int3 = Vector3<int>;
using Float3 = Vector3<float>;
using Double3 = Vector3<double>;

template <typename T>
struct Matrix3 {
  Vector3<T> x, y, z;  // Rows.

  SLIDEAUG_HOST_DEVICE Vector3<T> operator*(Vector3<T> b) const {
    return {x.Dot(b), y.Dot(b), z.Dot(b)};
  }
  // The transposed inverse times the determinant.
  SLIDEAUG_HOST_DEVICE Matrix3 ComputeCofactors() const {
    return {y.Cross(z), z.Cross(x), x.Cross(y)};
  }
};

SLIDEAUG_HOST_DEVICE float RoundToLevel(float value) {
  return rintf(ClampToRange(value, 0.F, 255.F));
}

// Resampling overshoots [0, 1] slightly, whereas normalised or [0, 255] values exceed it by far.
inline constexpr float kMinUnitValue = -0.25F;
inline constexpr float kMaxUnitValue = 1.25F;

SLIDEAUG_HOST_DEVICE bool IsValidUnitValue(float value) {
  return value >= kMinUnitValue && value <= kMaxUnitValue;
}

// Equals the conversion in the Python client.
SLIDEAUG_HOST_DEVICE uint8_t ConvertToLevel(float unit_value) {
  return static_cast<uint8_t>(RoundToLevel(unit_value * 255));
}

inline constexpr int kFloatMantissaBitCount = 23;

// `value` is a positive normal number. Accurate to about the rounding error of a float.
SLIDEAUG_HOST_DEVICE float ComputeLog2(float value) {
  // value = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
  constexpr int32_t kSqrtHalfBits = 0x3F3504F3;
  int32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  const int32_t exponent = (bits - kSqrtHalfBits) >> kFloatMantissaBitCount;
  bits -= exponent * (1 << kFloatMantissaBitCount);
  float mantissa = 0;
  memcpy(&mantissa, &bits, sizeof(bits));
  const float r = (mantissa - 1) / (mantissa + 1);
  const float r2 = r * r;
  return static_cast<float>(exponent) +
         r * (2.88539008F + r2 * (0.96179669F + r2 * (0.57707802F + r2 * 0.41219858F)));
}

// `exponent` is in [-100, 100]. Accurate to about the rounding error of a float.
SLIDEAUG_HOST_DEVICE float ComputeExp2(float exponent) {
  const float nearest_integer = rintf(exponent);
  const float x = exponent - nearest_integer;
  float power =
      1 + x * (0.69314718F +
               x * (0.24022651F +
                    x * (0.05550411F + x * (0.00961813F + x * (0.00133336F + x * 0.00015404F)))));
  int32_t bits = 0;
  memcpy(&bits, &power, sizeof(bits));
  bits += static_cast<int32_t>(nearest_integer) * (1 << kFloatMantissaBitCount);
  memcpy(&power, &bits, sizeof(bits));
  return power;
}

// Reflects `coordinate` into [0, last] about both ends, without repeating them.
SLIDEAUG_HOST_DEVICE int ReflectCoordinate(int coordinate, int last) {
  coordinate = coordinate < 0 ? -coordinate : coordinate;
  if (coordinate <= last) return coordinate;
  if (last == 0) return 0;
  coordinate %= 2 * last;
  return SelectMin(coordinate, 2 * last - coordinate);
}

}  // namespace slideaug
