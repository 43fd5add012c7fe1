#include "core/ops/row_host.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "core/ops/row_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/ops/row_host.cc"
#include <hwy/foreach_target.h>  // Must precede highway.h.
//
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace slideaug::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The bits of the smallest float32 magnitude that is not finite after rounding to T. Magnitudes
// have the order of their bits, and NaN follows infinity.
template <typename T>
constexpr int32_t kOverflowBits = std::is_same_v<T, hwy::float16_t>    ? 0x477FF000
                                  : std::is_same_v<T, hwy::bfloat16_t> ? 0x7F7F8000
                                                                       : 0x7F800000;

// The float32 lanes that one vector of T provides or fills.
template <typename T>
using FloatTag = hn::Rebind<float, hn::ScalableTag<std::conditional_t<sizeof(T) == 8, T, float>>>;
// For the columns that do not fill a vector.
using TailTag = hn::CappedTag<float, 1>;

template <typename Function>
HWY_INLINE void VisitElementType(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::kFloat16: return function(hwy::float16_t());
    case DType::kBFloat16: return function(hwy::bfloat16_t());
    case DType::kFloat64: return function(0.0);
    default: return function(0.F);
  }
}

template <typename Tag, typename T>
HWY_INLINE hn::Vec<Tag> LoadFloats(Tag tag, const T* source) {
  const auto values = hn::LoadU(hn::Rebind<T, Tag>(), source);
  if constexpr (sizeof(T) < sizeof(float)) return hn::PromoteTo(tag, values);
  if constexpr (sizeof(T) > sizeof(float)) return hn::DemoteTo(tag, values);
  if constexpr (sizeof(T) == sizeof(float)) return values;
}

template <typename Tag, typename T>
HWY_INLINE void StoreFloats(Tag /*tag*/, hn::Vec<Tag> values, T* target) {
  const hn::Rebind<T, Tag> tag;
  if constexpr (sizeof(T) < sizeof(float)) hn::StoreU(hn::DemoteTo(tag, values), tag, target);
  if constexpr (sizeof(T) > sizeof(float)) hn::StoreU(hn::PromoteTo(tag, values), tag, target);
  if constexpr (sizeof(T) == sizeof(float)) hn::StoreU(values, tag, target);
}

// Returns whether the row is finite. The compiler vectorises this loop.
template <typename T, bool kStores>
HWY_INLINE bool ScanRow(const std::byte* __restrict input, std::byte* __restrict output,
                        int64_t width) {
  using Bits = hwy::UnsignedFromSize<sizeof(T)>;
  constexpr Bits kExponentMask = hwy::ExponentMask<T>();
  constexpr auto kExponentUnit = static_cast<Bits>(kExponentMask & -kExponentMask);
  Bits carries = 0;  // Incrementing the largest exponent carries into the sign bit.
  for (int64_t column = 0; column < width; ++column) {
    Bits bits = 0;
    std::memcpy(&bits, input + column * sizeof(T), sizeof(T));
    if constexpr (kStores) std::memcpy(output + column * sizeof(T), &bits, sizeof(T));
    carries |= static_cast<Bits>((bits & kExponentMask) + kExponentUnit);
  }
  return (carries & hwy::SignMask<T>()) == 0;
}

void CopyRows(const RowBlock& rows) {
  VisitElementType(rows.dtype, [&]<typename T>(T /*type*/) HWY_ATTR {
    for (int64_t offset = 0; offset < rows.row_count; ++offset) {
      const int64_t start = offset * rows.width * int64_t{sizeof(T)};
      rows.faults[offset].input =
          rows.input == rows.output
              ? !ScanRow<T, false>(rows.input + start, nullptr, rows.width)
              : !ScanRow<T, true>(rows.input + start, rows.output + start, rows.width);
    }
  });
}

// Calls `function(tag, begin, end)` for the columns that fill vectors, and then for the others.
template <typename T, typename Function>
HWY_INLINE void SplitColumns(int64_t width, const Function& function) {
  const int64_t tail_start = width - width % int64_t{hn::MaxLanes(FloatTag<T>())};
  function(FloatTag<T>(), 0, tail_start);
  if (tail_start < width) function(TailTag(), tail_start, width);
}

void StandardizeRows(const RowBlock& rows, const float* mean, const float* inverse_scale,
                     float* output) {
  VisitElementType(rows.dtype, [=]<typename T>(T /*type*/) HWY_ATTR {
    for (int64_t offset = 0; offset < rows.row_count; ++offset) {
      const T* source = reinterpret_cast<const T*>(rows.input) + offset * rows.width;
      float* target = output + offset * rows.width;
      SplitColumns<T>(rows.width, [=](auto tag, int64_t column, int64_t end) HWY_ATTR {
        for (; column < end; column += hn::MaxLanes(tag)) {
          const auto centered =
              hn::Sub(LoadFloats(tag, source + column), hn::LoadU(tag, mean + column));
          hn::StoreU(hn::Mul(centered, hn::LoadU(tag, inverse_scale + column)), tag,
                     target + column);
        }
      });
    }
  });
}

template <typename T>
HWY_INLINE RowFaults AddResidual(const T* input, const float* scale, const float* residual,
                                 int64_t width, T* output) {
  // Loading makes a large float64 value infinite, and without F16C, a float16 infinity finite.
  constexpr bool kIsLoadInexact =
      sizeof(T) == 8 || (std::is_same_v<T, hwy::float16_t> && HWY_TARGET > HWY_AVX2);
  const bool fails_scan =
      kIsLoadInexact &&
      !ScanRow<T, false>(reinterpret_cast<const std::byte*>(input), nullptr, width);
  int32_t max_input_bits = 0;
  int32_t max_output_bits = 0;
  SplitColumns<T>(width, [&](auto tag, int64_t column, int64_t end) HWY_ATTR {
    const hn::RebindToSigned<decltype(tag)> bits_tag;
    auto input_bits = hn::Zero(bits_tag);
    auto output_bits = hn::Zero(bits_tag);
    for (; column < end; column += hn::MaxLanes(tag)) {
      const auto values = LoadFloats(tag, input + column);
      const auto sums =
          hn::MulAdd(hn::LoadU(tag, residual + column), hn::LoadU(tag, scale + column), values);
      StoreFloats(tag, sums, output + column);
      input_bits = hn::Max(input_bits, hn::BitCast(bits_tag, hn::Abs(values)));
      output_bits = hn::Max(output_bits, hn::BitCast(bits_tag, hn::Abs(sums)));
    }
    max_input_bits = std::max(max_input_bits, hn::ReduceMax(bits_tag, input_bits));
    max_output_bits = std::max(max_output_bits, hn::ReduceMax(bits_tag, output_bits));
  });
  return {.input = kIsLoadInexact ? fails_scan : max_input_bits >= kOverflowBits<float>,
          .output = max_output_bits >= kOverflowBits<T>};
}

void AddResiduals(const RowBlock& rows, const float* scale, const float* residuals,
                  int64_t residual_stride) {
  VisitElementType(rows.dtype, [&]<typename T>(T /*type*/) HWY_ATTR {
    for (int64_t offset = 0; offset < rows.row_count; ++offset) {
      rows.faults[offset] =
          AddResidual(reinterpret_cast<const T*>(rows.input) + offset * rows.width, scale,
                      residuals + offset * residual_stride, rows.width,
                      reinterpret_cast<T*>(rows.output) + offset * rows.width);
    }
  });
}

}  // namespace
}  // namespace slideaug::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace slideaug {
namespace {

HWY_EXPORT(CopyRows);
HWY_EXPORT(StandardizeRows);
HWY_EXPORT(AddResiduals);

}  // namespace

void CopyHostRows(const RowBlock& rows) { HWY_DYNAMIC_DISPATCH(CopyRows)(rows); }

void StandardizeHostRows(const RowBlock& rows, const float* mean, const float* inverse_scale,
                         float* output) {
  HWY_DYNAMIC_DISPATCH(StandardizeRows)(rows, mean, inverse_scale, output);
}

void AddHostResiduals(const RowBlock& rows, const float* scale, const float* residuals,
                      int64_t residual_stride) {
  HWY_DYNAMIC_DISPATCH(AddResiduals)(rows, scale, residuals, residual_stride);
}

}  // namespace slideaug
#endif
