#include "core/runtime/tensors.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <mutex>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/stored_array.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

absl::Status ValidateFloatType(const std::string& name, DType dtype) {
  if (IsFloat(dtype)) return absl::OkStatus();
  return MakeInvalidArgumentError("tensor '", name, "' must be floating-point; got ",
                                  Info(dtype).name);
}

// The extremes propagate NaN, and take one pass where isfinite takes four.
absl::Status ValidateFinite(const std::string& name, const at::Tensor& tensor) {
  if (tensor.numel() == 0) return absl::OkStatus();
  const auto [minimum, maximum] = tensor.aminmax();
  if (std::isfinite(minimum.item<float>()) && std::isfinite(maximum.item<float>()))
    return absl::OkStatus();
  return MakeInvalidArgumentError("tensor '", name, "' contains NaN or infinity");
}

}  // namespace

at::ScalarType ToScalarType(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return at::kHalf;
    case DType::kBFloat16: return at::kBFloat16;
    case DType::kFloat64: return at::kDouble;
    default: return at::kFloat;
  }
}

at::Tensor ToTensor(const Array& array) {
  const at::Tensor tensor = at::empty(array.shape, ToScalarType(array.dtype));
  std::ranges::copy(array.bytes, static_cast<char*>(tensor.data_ptr()));
  return tensor.to(at::kFloat);
}

Array ToArray(const at::Tensor& tensor) {
  const at::Tensor host_tensor = tensor.detach().to(at::kCPU, at::kFloat).contiguous();
  return FloatArray(host_tensor.sizes().vec(),
                    {host_tensor.data_ptr<float>(), static_cast<size_t>(host_tensor.numel())});
}

absl::StatusOr<TensorMap> ToTensors(const std::map<std::string, Array>& arrays) {
  TensorMap tensors;
  for (const auto& [name, array] : arrays) {
    ABSL_RETURN_IF_ERROR(ValidateFloatType(name, array.dtype));
    tensors[name] = ToTensor(array);
    ABSL_RETURN_IF_ERROR(ValidateFinite(name, tensors[name]));
  }
  return tensors;
}

absl::StatusOr<at::Tensor> LoadTensor(const std::string& name, const StoredArray& array) {
  constexpr int64_t kMinBytesPerThread = 256 << 10;
  ABSL_RETURN_IF_ERROR(ValidateFloatType(name, array.dtype));
  at::Tensor tensor = at::empty(array.shape, ToScalarType(array.dtype));
  const std::span bytes(static_cast<char*>(tensor.data_ptr()), tensor.nbytes());
  std::mutex mutex;  // Guards `status`.
  absl::Status status;
  at::parallel_for(0, std::ssize(bytes), kMinBytesPerThread, [&](int64_t begin, int64_t end) {
    const absl::Status read_status = array.bytes.ReadInto(begin, bytes.subspan(begin, end - begin));
    const std::scoped_lock lock(mutex);
    status.Update(read_status);
  });
  ABSL_RETURN_IF_ERROR(status);
  tensor = tensor.to(at::kFloat);
  ABSL_RETURN_IF_ERROR(ValidateFinite(name, tensor));
  return tensor;
}

std::map<std::string, Array> ToArrays(const TensorMap& tensors) {
  std::map<std::string, Array> arrays;
  for (const auto& [name, tensor] : tensors) arrays[name] = ToArray(tensor);
  return arrays;
}

std::vector<float> ToVector(const at::Tensor& tensor) {
  const at::Tensor values = tensor.contiguous();
  return {values.const_data_ptr<float>(), values.const_data_ptr<float>() + values.numel()};
}

TensorMap ToDevice(TensorMap tensors, c10::Device device) {
  for (auto& [name, tensor] : tensors) tensor = tensor.to(device);
  return tensors;
}

TensorMap AddNamePrefix(const TensorMap& tensors, std::string_view prefix) {
  TensorMap renamed_tensors;
  for (const auto& [name, tensor] : tensors) renamed_tensors[absl::StrCat(prefix, name)] = tensor;
  return renamed_tensors;
}

TensorMap ExtractByPrefix(const TensorMap& tensors, std::string_view prefix) {
  TensorMap matching_tensors;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) matching_tensors[name.substr(prefix.size())] = tensor;
  }
  return matching_tensors;
}

absl::Status ValidateTensorShape(const TensorMap& tensors, const std::string& name,
                                 at::IntArrayRef expected_shape) {
  const auto it = tensors.find(name);
  if (it == tensors.end()) return MakeInvalidArgumentError("tensor '", name, "' is missing");
  const at::IntArrayRef actual_shape = it->second.sizes();
  const auto matches_size = [](int64_t actual_size, int64_t expected_size) {
    return expected_size < 0 ? actual_size > 0 : actual_size == expected_size;
  };
  if (std::ranges::equal(actual_shape, expected_shape, matches_size)) return absl::OkStatus();
  return MakeInvalidArgumentError("tensor '", name, "' must have shape (",
                                  absl::StrJoin(expected_shape, ", "), "); got (",
                                  absl::StrJoin(actual_shape, ", "), ")");
}

}  // namespace slideaug
