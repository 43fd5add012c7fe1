#include "core/base/array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/cpu_clones.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

// Indexed by DType.
constexpr std::array<DTypeInfo, 10> kDTypeInfos = {{
    {DType::kFloat16, 2, "float16", "f2", "F16", "HalfStorage"},
    {DType::kBFloat16, 2, "bfloat16", "", "BF16", "BFloat16Storage"},
    {DType::kFloat32, 4, "float32", "f4", "F32", "FloatStorage"},
    {DType::kFloat64, 8, "float64", "f8", "F64", "DoubleStorage"},
    {DType::kUInt8, 1, "uint8", "u1", "U8", "ByteStorage"},
    {DType::kInt8, 1, "int8", "i1", "I8", "CharStorage"},
    {DType::kInt16, 2, "int16", "i2", "I16", "ShortStorage"},
    {DType::kInt32, 4, "int32", "i4", "I32", "IntStorage"},
    {DType::kInt64, 8, "int64", "i8", "I64", "LongStorage"},
    {DType::kBool, 1, "bool", "b1", "BOOL", "BoolStorage"},
}};

template <typename T, typename Output = float, typename Convert = std::identity>
std::vector<Output> ConvertElements(std::string_view bytes, Convert convert = {}) {
  std::vector<Output> values(bytes.size() / sizeof(T));
  for (size_t i = 0; i < values.size(); ++i) {
    T value;
    std::memcpy(&value, bytes.data() + (i * sizeof(T)), sizeof(T));
    values[i] = static_cast<Output>(convert(value));
  }
  return values;
}

// Without F16C in the baseline, a cast from _Float16 calls a library function for each element.
SLIDEAUG_CPU_CLONES void ConvertHalves(std::string_view bytes, float* __restrict values) {
  constexpr uint32_t kExponentMask = 0x1F << 23;
  constexpr uint32_t kExponentOffset = (127 - 15) << 23;
  for (size_t i = 0; i < bytes.size() / sizeof(uint16_t); ++i) {
    uint16_t half = 0;
    std::memcpy(&half, &bytes[i * sizeof(half)], sizeof(half));
    const uint32_t magnitude = (half & 0x7FFFU) << 13;
    const uint32_t exponent = magnitude & kExponentMask;
    const uint32_t normal = magnitude + kExponentOffset * (exponent == kExponentMask ? 2 : 1);
    const auto subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(normal + (1 << 23)) - 0x1p-14F);
    values[i] = std::bit_cast<float>((exponent == 0 ? subnormal : normal) | (half & 0x8000U) << 16);
  }
}

}  // namespace

const DTypeInfo& Info(DType dtype) { return kDTypeInfos.at(std::to_underlying(dtype)); }

absl::StatusOr<DType> FindDType(std::string_view DTypeInfo::* name_field, std::string_view name) {
  for (const DTypeInfo& info : kDTypeInfos) {
    if (!name.empty() && info.*name_field == name) return info.dtype;
  }
  return MakeInvalidArgumentError("element type '", name, "' is not supported");
}

absl::StatusOr<int64_t> ByteSize(DType dtype, std::span<const int64_t> shape) {
  int64_t size_bytes = Info(dtype).size;
  for (const int64_t dimension : shape) {
    if (dimension < 0 || __builtin_mul_overflow(size_bytes, dimension, &size_bytes)) {
      return MakeInvalidArgumentError(
          "shape must have non-negative dimensions and a byte size that fits in int64; got (",
          absl::StrJoin(shape, ", "), ")");
    }
  }
  return size_bytes;
}

std::vector<float> ToFloats(DType dtype, std::string_view bytes) {
  switch (dtype) {
    case DType::kFloat16: {
      std::vector<float> values(bytes.size() / sizeof(uint16_t));
      ConvertHalves(bytes, values.data());
      return values;
    }
    case DType::kBFloat16:
      return ConvertElements<uint16_t>(
          bytes, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
    case DType::kFloat64: return ConvertElements<double>(bytes);
    default: {
      std::vector<float> values(bytes.size() / sizeof(float));
      bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(float));
      return values;
    }
  }
}

std::vector<double> ToDoubles(DType dtype, std::string_view bytes) {
  switch (dtype) {
    case DType::kFloat64: return ConvertElements<double, double>(bytes);
    case DType::kInt64: return ConvertElements<int64_t, double>(bytes);
    case DType::kInt32: return ConvertElements<int32_t, double>(bytes);
    case DType::kInt16: return ConvertElements<int16_t, double>(bytes);
    case DType::kInt8: return ConvertElements<int8_t, double>(bytes);
    case DType::kUInt8:
    case DType::kBool: return ConvertElements<uint8_t, double>(bytes);
    default: {
      const std::vector<float> values = ToFloats(dtype, bytes);
      return {values.begin(), values.end()};
    }
  }
}

Array FloatArray(std::vector<int64_t> shape, std::span<const float> values) {
  return {.shape = std::move(shape),
          .bytes = {reinterpret_cast<const char*>(values.data()), values.size_bytes()}};
}

}  // namespace slideaug
