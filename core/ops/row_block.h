#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/base/array.h"
#include "core/ops/kernels/row_faults.h"

namespace slideaug {

// The rows at the offsets first_offset + i * stride, for i in [0, count).
struct RowSelection {
  int64_t first_offset = 0, stride = 1, count = 0;
};

// Contiguous rows of a bag, and the memory that receives their results. It owns nothing.
struct RowBlock {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;  // Equals `input`, or does not overlap it.
  RowFaults* faults = nullptr;  // One for each row, initially zero.
  // Set if the three arrays above are in this device's memory. Operations then run as kernels on
  // its current stream. Otherwise they run on the calling thread.
  std::optional<c10::Device> device;

  DType dtype = DType::kFloat32;
  int64_t width = 0;
  int64_t row_count = 0;

  // The rows' indices in the bag are `indices`, or if that is empty, count from `first_index`.
  int64_t first_index = 0;
  std::span<const int64_t> indices;

  int64_t GetRowBytes() const { return width * Info(dtype).size; }
  int64_t GetByteCount() const { return row_count * GetRowBytes(); }

  int64_t GetRowIndex(int64_t offset) const {
    return indices.empty() ? first_index + offset : indices[offset];
  }

  RowBlock Slice(int64_t offset, int64_t count) const {
    RowBlock slice = *this;
    const int64_t byte_offset = offset * GetRowBytes();
    slice.input += byte_offset;
    slice.output += byte_offset;
    slice.faults += offset;
    slice.row_count = count;
    slice.first_index += offset;
    if (!indices.empty()) slice.indices = indices.subspan(offset, count);
    return slice;
  }
};

}  // namespace slideaug
