#pragma once

#include <vector>

#include "core/base/array.h"
#include "core/base/random_access_reader.h"

namespace slideaug {

// A dense, row-major array whose elements are read on demand. Thread-safe.
struct StoredArray {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  RandomAccessReader bytes;

  static StoredArray FromArray(Array array) {
    return {array.dtype, std::move(array.shape), RandomAccessReader(std::move(array.bytes))};
  }
  // Reads the entire array into memory.
  absl::StatusOr<Array> Load() const;

  // A row is a vector along the last axis.
  int64_t width() const { return shape.empty() ? 1 : shape.back(); }
  int64_t row_bytes() const { return width() * Info(dtype).size; }
  int64_t row_count() const { return bytes.size() == 0 ? 0 : bytes.size() / row_bytes(); }
  absl::StatusOr<std::string> ReadRows(int64_t first_row_index, int64_t count) const {
    return bytes.Read(first_row_index * row_bytes(), count * row_bytes());
  }
  // `row_indices` must be in ascending order.
  absl::StatusOr<std::string> ReadRows(std::span<const int64_t> row_indices) const;
};

// The position of an array's elements in a flat buffer. `strides` and `offset` are in elements.
struct ArrayLayout {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  int64_t offset = 0;
};

// Returns the contiguous layout in C (row-major) or Fortran (column-major) order.
ArrayLayout MakeDenseLayout(DType dtype, std::vector<int64_t> shape, bool fortran_order = false);

// Presents the elements that `layout` selects from `buffer` as a dense array. Checks bounds.
absl::StatusOr<StoredArray> GatherArray(const ArrayLayout& layout,
                                        const RandomAccessReader& buffer);

// Lazily applies `transform_row`, which writes `width` elements of `dtype`, to each row of `array`.
// Any axes of `array` before the last two must have length 1.
StoredArray MapRows(
    const StoredArray& array, DType dtype, int64_t width,
    std::function<void(int64_t row_index, std::string_view input, char* output)> transform_row);

}  // namespace slideaug
