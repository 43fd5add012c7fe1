#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace slideaug {

// A matrix product for a fused pass on one CPU core, in float32, int16 or int8. The caller computes
// each input row in the L1 cache and passes it to PackRow, and then multiplies a block of packed
// rows. A row's result does not depend on the other rows or on their count. Thread-safe.
class RowLayer {
 public:
  // The rows of a block. Their activations stay in the L2 cache.
  static constexpr int64_t kBlockRowCount = 48;

  // The floats that a caller provides for each input or output row of `width` values.
  static constexpr int64_t PadWidth(int64_t width) { return (width + 63) / 64 * 64; }

  // For an integer type, weights are quantised for each output, and inputs for each row. The
  // relative error is about 0.03% with int16, and 1% with int8.
  enum class Precision : uint8_t { kFloat32, kInt16, kInt8 };

  // `weight` is row-major (output width, input_width).
  RowLayer(std::span<const float> weight, int64_t input_width, Precision precision);

  // The floats that PackRow needs for each row.
  int64_t GetPackedRowSize() const;

  // Stores `row` at `row_index` of `packed_rows`, and overwrites the padding of `row`. The product
  // of a non-finite row is not finite.
  void PackRow(float* row, int64_t row_index, float* packed_rows) const;

  // PadWidth of the output width.
  int64_t GetOutputStride() const;

  // Writes `row_count` rows of GetOutputStride() floats to `output`. Their padding is unspecified.
  // Meanwhile it prefetches `upcoming_bytes`, so that the caller does not wait for memory later.
  void MultiplyRows(const float* packed_rows, int64_t row_count, float* output,
                    std::span<const std::byte> upcoming_bytes = {}) const;

  // The packed weights, and the kernels that read their layout.
  struct Packed;

 private:
  std::shared_ptr<const Packed> packed_;
};

// Returns uninitialised floats, aligned to a cache line, that the calling thread owns. They are
// valid until its next call.
float* GetThreadScratch(int64_t float_count);

}  // namespace slideaug
