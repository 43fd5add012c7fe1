#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/array.h"

namespace slideaug {

struct StoredArray;

using TensorMap = std::map<std::string, at::Tensor>;

// Lower bound on a feature's standard deviation during standardisation, as a fraction of the
// typical standard deviation. Without it, the rare nonzero values of a sparse feature would become
// outliers.
inline constexpr double kMinRelativeScale = 0.05;

// `dtype` must be a floating-point type.
at::ScalarType ToScalarType(DType dtype);

// Copy floating-point data and convert it to float32.
at::Tensor ToTensor(const Array& array);
Array ToArray(const at::Tensor& tensor);

// Copies a float32 tensor in host memory, in row-major order.
std::vector<float> ToVector(const at::Tensor& tensor);

// Fails if an array is not floating-point or contains a non-finite value.
absl::StatusOr<TensorMap> ToTensors(const std::map<std::string, Array>& arrays);
// Like ToTensors, for one array, which it reads in parallel.
absl::StatusOr<at::Tensor> LoadTensor(const std::string& name, const StoredArray& array);
std::map<std::string, Array> ToArrays(const TensorMap& tensors);

TensorMap ToDevice(TensorMap tensors, c10::Device device);

TensorMap AddNamePrefix(const TensorMap& tensors, std::string_view prefix);

// Returns the tensors whose names start with `prefix`, with the prefix removed.
TensorMap ExtractByPrefix(const TensorMap& tensors, std::string_view prefix);

// Fails unless tensor `name` exists and has `expected_shape`, where -1 matches any positive size.
absl::Status ValidateTensorShape(const TensorMap& tensors, const std::string& name,
                                 at::IntArrayRef expected_shape);

}  // namespace slideaug
