#include "core/base/stored_array.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"

namespace slideaug {
namespace {

bool IsWithinBounds(const ArrayLayout& layout, int64_t buffer_element_count) {
  int64_t last_index = layout.offset;
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    int64_t axis_extent = 0;
    if (layout.strides[axis] < 0 ||
        __builtin_mul_overflow(layout.shape[axis] - 1, layout.strides[axis], &axis_extent) ||
        __builtin_add_overflow(last_index, axis_extent, &last_index)) {
      return false;
    }
  }
  return layout.offset >= 0 && last_index < buffer_element_count;
}

// One axis of a strided copy. Strides are in bytes.
struct CopyAxis {
  int64_t length;
  int64_t input_stride;
  int64_t output_stride;
};

void CopyStrided(std::span<const CopyAxis> axes, int64_t element_bytes, const char* input,
                 char* output) {
  if (axes.empty()) {
    std::memcpy(output, input, element_bytes);
    return;
  }
  for (int64_t i = 0; i < axes[0].length; ++i)
    CopyStrided(axes.subspan(1), element_bytes, input + i * axes[0].input_stride,
                output + i * axes[0].output_stride);
}

// `axes` must be sorted by decreasing input stride. The input range is split along them until it is
// small or at least half of it is needed, so that reading a few rows of a transposed array does not
// read the entire array.
absl::Status ReadStrided(const RandomAccessReader& buffer, int64_t offset,
                         std::span<const CopyAxis> axes, int64_t element_bytes, char* output) {
  constexpr int64_t kMaxSparseReadBytes = 1 << 20;
  int64_t requested_bytes = element_bytes;
  int64_t input_range_bytes = element_bytes;
  for (const CopyAxis& axis : axes) {
    requested_bytes *= axis.length;
    input_range_bytes += (axis.length - 1) * axis.input_stride;
  }
  if (input_range_bytes <= std::max(kMaxSparseReadBytes, 2 * requested_bytes)) {
    ABSL_ASSIGN_OR_RETURN(const std::string input, buffer.Read(offset, input_range_bytes));
    CopyStrided(axes, element_bytes, input.data(), output);
    return absl::OkStatus();
  }
  for (int64_t i = 0; i < axes[0].length; ++i) {
    ABSL_RETURN_IF_ERROR(ReadStrided(buffer, offset + i * axes[0].input_stride, axes.subspan(1),
                                     element_bytes, output + i * axes[0].output_stride));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Array> StoredArray::Load() const {
  ABSL_ASSIGN_OR_RETURN(std::string contents, bytes.ReadAll());
  return Array{dtype, shape, std::move(contents)};
}

absl::StatusOr<std::string> StoredArray::ReadRows(std::span<const int64_t> row_indices) const {
  // Nearby rows are coalesced into one read, since a short gap is cheaper to read than to skip.
  constexpr int64_t kMaxGapBytes = 32 << 10;
  constexpr int64_t kMaxRunBytes = 4 << 20;
  std::string rows;
  rows.reserve(row_indices.size() * row_bytes());
  while (!row_indices.empty()) {
    const int64_t first_row_index = row_indices[0];
    size_t run_length = 1;
    while (run_length < row_indices.size() &&
           (row_indices[run_length] - row_indices[run_length - 1] - 1) * row_bytes() <=
               kMaxGapBytes &&
           (row_indices[run_length] - first_row_index) * row_bytes() <= kMaxRunBytes)
      ++run_length;
    ABSL_ASSIGN_OR_RETURN(
        const std::string range,
        ReadRows(first_row_index, row_indices[run_length - 1] - first_row_index + 1));
    for (const int64_t row_index : row_indices.first(run_length))
      rows.append(range, (row_index - first_row_index) * row_bytes(), row_bytes());
    row_indices = row_indices.subspan(run_length);
  }
  return rows;
}

ArrayLayout MakeDenseLayout(DType dtype, std::vector<int64_t> shape, bool fortran_order) {
  const size_t rank = shape.size();
  std::vector<int64_t> strides(rank);
  uint64_t stride = 1;  // Unsigned, because it wraps for shapes that GatherArray later rejects.
  for (size_t i = 0; i < rank; ++i) {
    const size_t axis = fortran_order ? i : rank - 1 - i;
    strides[axis] = static_cast<int64_t>(stride);
    stride *= shape[axis];
  }
  return {.dtype = dtype, .shape = std::move(shape), .strides = std::move(strides)};
}

absl::StatusOr<StoredArray> GatherArray(const ArrayLayout& layout,
                                        const RandomAccessReader& buffer) {
  ABSL_ASSIGN_OR_RETURN(const int64_t size_bytes, ByteSize(layout.dtype, layout.shape));
  StoredArray array{.dtype = layout.dtype, .shape = layout.shape};
  if (size_bytes == 0) return array;
  const int64_t element_bytes = Info(layout.dtype).size;
  if (layout.strides.size() != layout.shape.size() || size_bytes > buffer.size() ||
      !IsWithinBounds(layout, buffer.size() / element_bytes)) {
    return MakeInvalidArgumentError("the data is truncated: an array of shape (",
                                    absl::StrJoin(layout.shape, ", "), ") does not fit in ",
                                    buffer.size(), " bytes");
  }
  const std::vector<int64_t> dense_strides = MakeDenseLayout(layout.dtype, layout.shape).strides;
  std::vector<CopyAxis> axes;
  for (size_t i = 0; i < dense_strides.size(); ++i) {
    if (layout.shape[i] > 1)
      axes.push_back(
          {layout.shape[i], layout.strides[i] * element_bytes, dense_strides[i] * element_bytes});
  }
  const int64_t start_offset = layout.offset * element_bytes;
  if (std::ranges::equal(axes, axes, {}, &CopyAxis::input_stride, &CopyAxis::output_stride)) {
    ABSL_ASSIGN_OR_RETURN(array.bytes, buffer.Slice(start_offset, size_bytes));
    return array;
  }
  array.bytes = RandomAccessReader::FromRows(
      axes[0].length, axes[0].output_stride,
      [=](int64_t first_row_index, int64_t row_count, char* output) {
        std::vector<CopyAxis> range_axes = axes;
        range_axes[0].length = row_count;
        std::ranges::stable_sort(range_axes, std::greater(), &CopyAxis::input_stride);
        return ReadStrided(buffer, start_offset + first_row_index * axes[0].input_stride,
                           range_axes, element_bytes, output);
      });
  return array;
}

StoredArray MapRows(
    const StoredArray& array, DType dtype, int64_t width,
    std::function<void(int64_t row_index, std::string_view input, char* output)> transform_row) {
  StoredArray result{.dtype = dtype, .shape = array.shape};
  if (!result.shape.empty()) result.shape.back() = width;
  const int64_t input_row_bytes = array.row_bytes();
  const int64_t output_row_bytes = result.row_bytes();
  result.bytes = RandomAccessReader::FromRows(
      array.row_count(), output_row_bytes,
      [=, transform_row = std::move(transform_row)](int64_t first_row_index, int64_t row_count,
                                                    char* output) -> absl::Status {
        ABSL_ASSIGN_OR_RETURN(const std::string input, array.ReadRows(first_row_index, row_count));
        for (int64_t i = 0; i < row_count; ++i) {
          transform_row(first_row_index + i,
                        std::string_view(input).substr(i * input_row_bytes, input_row_bytes),
                        output + i * output_row_bytes);
        }
        return absl::OkStatus();
      });
  return result;
}

}  // namespace slideaug
