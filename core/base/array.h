#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace slideaug {

enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
};

// The size of an element type and its name in each file format. The name is empty if the format
// does not support the type.
struct DTypeInfo {
  DType dtype;
  int size;  // Bytes per element.
  std::string_view name;
  std::string_view numpy;
  std::string_view safetensors;
  std::string_view torch_storage;
};

const DTypeInfo& Info(DType dtype);

// Looks up a type by its name in one format, for example FindDType(&DTypeInfo::numpy, "f4").
absl::StatusOr<DType> FindDType(std::string_view DTypeInfo::* name_field, std::string_view name);

inline bool IsFloat(DType dtype) { return dtype <= DType::kFloat64; }

// Returns an array's size in bytes. Fails if a dimension is negative or the size overflows.
absl::StatusOr<int64_t> ByteSize(DType dtype, std::span<const int64_t> shape);

// A dense, row-major, little-endian array that owns its bytes.
struct Array {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  std::string bytes;

  template <typename T>
  std::span<T> As() {
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
  template <typename T>
  std::span<const T> As() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  bool operator==(const Array&) const = default;
};

// Converts elements of any floating-point `dtype` to float32.
std::vector<float> ToFloats(DType dtype, std::string_view bytes);

// Converts elements of any `dtype` to float64.
std::vector<double> ToDoubles(DType dtype, std::string_view bytes);

// Copies `values` into a float32 array.
Array FloatArray(std::vector<int64_t> shape, std::span<const float> values);

}  // namespace slideaug
