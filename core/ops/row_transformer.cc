#include "core/ops/row_transformer.h"

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/ops/row_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/ops/row_transformer.cc"
#include <hwy/foreach_target.h>  // Must precede highway.h.
//
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace slideaug::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using FloatTag = hn::CappedTag<float, TokenRows::kWidthMultiple / 2>;
using HeadTag = hn::CappedTag<float, FewKeyAttention::kHeadsPerGroup>;

constexpr int64_t kLaneCount = hn::MaxLanes(FloatTag());
constexpr int64_t kHeadsPerGroup = FewKeyAttention::kHeadsPerGroup;
constexpr int kMaxKeyCount = FewKeyAttention::kMaxKeyCount;

// Calls `function(index)` for each index below kCount, unrolled so that arrays stay in registers.
template <int kCount, typename Function>
HWY_INLINE void RepeatUnrolled(const Function& function) {
  HWY_UNROLL(16)
  for (int index = 0; index < kCount; ++index) function(index);
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadWithBias(Tag tag, const float* row, const float* bias, int64_t column) {
  return hn::Add(hn::LoadU(tag, row + column), hn::LoadU(tag, bias + column));
}

void AccumulateAndNormalize(TokenRows rows, float* residual_stream, float epsilon) {
  const FloatTag tag;
  for (int64_t row_index = 0; row_index < rows.row_count; ++row_index) {
    float* row = rows.values + row_index * rows.stride;
    float* sums = residual_stream + row_index * rows.stride;
    const auto accumulate = [&](int64_t column, hn::Vec<FloatTag> squares) HWY_ATTR {
      const auto sum =
          hn::Add(LoadWithBias(tag, row, rows.bias, column), hn::LoadU(tag, sums + column));
      hn::StoreU(sum, tag, sums + column);
      return hn::MulAdd(sum, sum, squares);
    };
    auto even_squares = hn::Zero(tag);
    auto odd_squares = hn::Zero(tag);
    for (int64_t column = 0; column < rows.width; column += 2 * kLaneCount) {
      even_squares = accumulate(column, even_squares);
      odd_squares = accumulate(column + kLaneCount, odd_squares);
    }
    const float mean_square =
        hn::ReduceSum(tag, hn::Add(even_squares, odd_squares)) / static_cast<float>(rows.width);
    // Multiplying by zero makes the row NaN, instead of zero, if its squares overflow.
    const auto scale = hn::Set(tag, 1 / std::sqrt(mean_square + epsilon) + 0 * mean_square);
    for (int64_t column = 0; column < rows.width; column += kLaneCount)
      hn::StoreU(hn::Mul(hn::LoadU(tag, sums + column), scale), tag, row + column);
  }
}

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop a vector's attributes

// GELU(x) = max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2. Abramowitz and Stegun's formula 7.1.28 gives
// erfc as a polynomial to the power -16. The coefficients include both constant factors.
void ApplyGelu(TokenRows rows) {
  static constexpr auto kCoefficients = [] {
    std::array coefficients = {1.0,          0.0705230784, 0.0422820123, 0.0092705272,
                               0.0001520143, 0.0002765672, 0.0000430638};
    double factor = 1.0442737824274138;  // The 16th root of 2.
    for (double& coefficient : coefficients) {
      coefficient *= factor;
      factor /= std::numbers::sqrt2;
    }
    return coefficients;
  }();
  // Independent vectors hide the latency of the polynomial.
  constexpr int kVectorCount = std::min<int>(4, TokenRows::kWidthMultiple / kLaneCount);
  const FloatTag tag;
  const auto get_coefficient = [&](int degree) HWY_ATTR {
    return hn::Set(tag, static_cast<float>(kCoefficients[degree]));
  };
  for (int64_t row_index = 0; row_index < rows.row_count; ++row_index) {
    float* row = rows.values + row_index * rows.stride;
    for (int64_t column = 0; column < rows.width; column += kVectorCount * kLaneCount) {
      hn::Vec<FloatTag> inputs[kVectorCount], magnitudes[kVectorCount], powers[kVectorCount];
      RepeatUnrolled<kVectorCount>([&](int i) HWY_ATTR {
        inputs[i] = LoadWithBias(tag, row, rows.bias, column + i * kLaneCount);
        magnitudes[i] = hn::Abs(inputs[i]);
        powers[i] = get_coefficient(6);
      });
      RepeatUnrolled<6>([&](int step) HWY_ATTR {
        RepeatUnrolled<kVectorCount>([&](int i) HWY_ATTR {
          powers[i] = hn::MulAdd(powers[i], magnitudes[i], get_coefficient(5 - step));
        });
      });
      RepeatUnrolled<4 * kVectorCount>([&](int step) HWY_ATTR {
        auto& power = powers[step % kVectorCount];
        power = hn::Mul(power, power);
      });
      RepeatUnrolled<kVectorCount>([&](int i) HWY_ATTR {
        const auto tail = hn::Div(magnitudes[i], powers[i]);
        hn::StoreU(hn::Sub(hn::Max(inputs[i], hn::Zero(tag)), tail), tag,
                   row + column + i * kLaneCount);
      });
    }
  }
}

// Calls `function(column, packed_offset)` for the first element of each vector of heads. The packed
// keys are ordered by group, by keys and then values, by the index within a head, by key, by head.
template <typename Function>
HWY_INLINE void ForEachHeadVector(const FewKeyAttention& attention, const Function& function) {
  const int64_t group_width = attention.head_width * kHeadsPerGroup;
  for (int64_t start = 0; start < attention.GetWidth(); start += group_width) {
    for (int64_t head = 0; head < kHeadsPerGroup; head += hn::MaxLanes(HeadTag()))
      function(start + head, 2 * kMaxKeyCount * start + head);
  }
}

HWY_INLINE hn::Vec<HeadTag> ComputeInverseNorms(const FewKeyAttention& attention, const float* row,
                                                const float* bias) {
  const HeadTag tag;
  auto squares = hn::Zero(tag);
  for (int64_t index = 0; index < attention.head_width; ++index) {
    const auto values = LoadWithBias(tag, row, bias, index * kHeadsPerGroup);
    squares = hn::MulAdd(values, values, squares);
  }
  const auto mean_squares =
      hn::MulAdd(squares, hn::Set(tag, 1 / static_cast<float>(attention.head_width)),
                 hn::Set(tag, attention.epsilon));
  return hn::Div(hn::Set(tag, 1), hn::Sqrt(mean_squares));
}

void PackAttentionKeys(FewKeyAttention attention, TokenRows rows, float* packed_keys) {
  const HeadTag tag;
  const int64_t values_offset = attention.head_width * kMaxKeyCount * kHeadsPerGroup;
  ForEachHeadVector(attention, [&](int64_t column, int64_t packed_offset) HWY_ATTR {
    for (int key_index = 0; key_index < kMaxKeyCount; ++key_index) {
      // The last key fills the unused slots, which AttendToKeys masks.
      const float* row = rows.values +
                         std::min<int64_t>(key_index, attention.key_count - 1) * rows.stride +
                         column;
      const float* bias = rows.bias + column;
      const auto scale = ComputeInverseNorms(attention, row, bias);
      for (int64_t index = 0; index < attention.head_width; ++index) {
        const int64_t offset = index * kHeadsPerGroup;
        float* key =
            packed_keys + packed_offset + offset * kMaxKeyCount + key_index * kHeadsPerGroup;
        hn::StoreU(hn::Mul(LoadWithBias(tag, row, bias, offset), scale), tag, key);
        hn::StoreU(LoadWithBias(tag, row, bias, offset + attention.GetWidth()), tag,
                   key + values_offset);
      }
    }
  });
}

void AttendToKeys(FewKeyAttention attention, TokenRows queries, const float* gain,
                  const float* shift, const float* packed_keys) {
  const HeadTag tag;
  std::array<float, kMaxKeyCount> masks{};
  std::fill(masks.begin() + attention.key_count, masks.end(),
            std::numeric_limits<float>::lowest() / 2);
  const auto attend = [&](float* row, const float* bias, const float* packed) HWY_ATTR {
    const auto load_packed = [&](int key_index) HWY_ATTR {
      return hn::LoadU(tag, packed + key_index * kHeadsPerGroup);
    };
    const auto scale = ComputeInverseNorms(attention, row, bias);
    hn::Vec<HeadTag> weights[kMaxKeyCount];
    RepeatUnrolled<kMaxKeyCount>([&](int i) HWY_ATTR { weights[i] = hn::Set(tag, masks[i]); });
    for (int64_t index = 0; index < attention.head_width; ++index) {
      const auto query =
          hn::MulAdd(hn::Mul(LoadWithBias(tag, row, bias, index * kHeadsPerGroup), scale),
                     hn::Set(tag, gain[index]), hn::Set(tag, shift[index]));
      RepeatUnrolled<kMaxKeyCount>(
          [&](int i) HWY_ATTR { weights[i] = hn::MulAdd(query, load_packed(i), weights[i]); });
      packed += kMaxKeyCount * kHeadsPerGroup;
    }

    auto max_logit = weights[0];
    RepeatUnrolled<kMaxKeyCount>([&](int i)
                                     HWY_ATTR { max_logit = hn::Max(max_logit, weights[i]); });
    auto total = hn::Zero(tag);
    RepeatUnrolled<kMaxKeyCount>([&](int i) HWY_ATTR {
      weights[i] = hn::Exp(tag, hn::Sub(weights[i], max_logit));
      total = hn::Add(total, weights[i]);
    });
    const auto inverse_total = hn::Div(hn::Set(tag, 1), total);

    for (int64_t index = 0; index < attention.head_width; ++index) {
      // Two sums halve the dependency chain.
      hn::Vec<HeadTag> sums[2] = {hn::Zero(tag), hn::Zero(tag)};
      RepeatUnrolled<kMaxKeyCount>([&](int i) HWY_ATTR {
        sums[i % 2] = hn::MulAdd(weights[i], load_packed(i), sums[i % 2]);
      });
      hn::StoreU(hn::Mul(hn::Add(sums[0], sums[1]), inverse_total), tag,
                 row + index * kHeadsPerGroup);
      packed += kMaxKeyCount * kHeadsPerGroup;
    }
  };
  ForEachHeadVector(attention, [&](int64_t column, int64_t packed_offset) HWY_ATTR {
    for (int64_t row_index = 0; row_index < queries.row_count; ++row_index) {
      attend(queries.values + row_index * queries.stride + column, queries.bias + column,
             packed_keys + packed_offset);
    }
  });
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace
}  // namespace slideaug::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace slideaug {
namespace {

HWY_EXPORT(AccumulateAndNormalize);
HWY_EXPORT(ApplyGelu);
HWY_EXPORT(PackAttentionKeys);
HWY_EXPORT(AttendToKeys);

}  // namespace

void AccumulateAndNormalizeRows(const TokenRows& rows, float* residual_stream, float epsilon) {
  HWY_DYNAMIC_DISPATCH(AccumulateAndNormalize)(rows, residual_stream, epsilon);
}

void ApplyGeluToRows(const TokenRows& rows) { HWY_DYNAMIC_DISPATCH(ApplyGelu)(rows); }

void FewKeyAttention::PackKeys(const TokenRows& keys_and_values, float* packed_keys) const {
  HWY_DYNAMIC_DISPATCH(PackAttentionKeys)(*this, keys_and_values, packed_keys);
}

void FewKeyAttention::AttendRows(const TokenRows& queries, const float* gain, const float* shift,
                                 const float* packed_keys) const {
  HWY_DYNAMIC_DISPATCH(AttendToKeys)(*this, queries, gain, shift, packed_keys);
}

}  // namespace slideaug
#endif
