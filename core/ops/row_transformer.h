#pragma once

// The steps between the RowLayer products of a small transformer, as SIMD loops on the calling
// thread. A row's result does not depend on the other rows.

#include <cstdint>

namespace slideaug {

// The output of a RowLayer. Each row has `width` values and then zeros, up to a multiple of
// kWidthMultiple. `bias` has the same padding, and has not been added yet.
struct TokenRows {
  static constexpr int64_t kWidthMultiple = 32;

  float* values;
  const float* bias;
  int64_t row_count, width, stride;
};

// Adds the rows to `residual_stream`, which has their stride and padding, and replaces each with
// its sum divided by sqrt(mean square + epsilon).
void AccumulateAndNormalizeRows(const TokenRows& rows, float* residual_stream, float epsilon);

// Applies the erf form of GELU in place, with an absolute error below 2e-6 besides rounding.
void ApplyGeluToRows(const TokenRows& rows);

// Attention to a few keys, in which each head's queries and keys are divided by their root mean
// square. The heads are the SIMD lanes, so no sum crosses lanes: the columns of a query, a key or a
// value are ordered by group of kHeadsPerGroup heads, then by the index within a head, then by
// head.
struct FewKeyAttention {
  static constexpr int64_t kHeadsPerGroup = 8;
  static constexpr int kMaxKeyCount = 13;

  int64_t GetWidth() const { return group_count * head_width * kHeadsPerGroup; }
  // The floats that PackKeys writes.
  int64_t GetPackedKeysSize() const { return 2 * kMaxKeyCount * GetWidth(); }

  // Each of the `key_count` rows holds a key and then a value.
  void PackKeys(const TokenRows& keys_and_values, float* packed_keys) const;

  // Replaces each query with its result. `gain` and `shift` have `head_width` values, and apply to
  // the normalised queries.
  void AttendRows(const TokenRows& queries, const float* gain, const float* shift,
                  const float* packed_keys) const;

  int64_t group_count, head_width, key_count;
  float epsilon;
};

}  // namespace slideaug
