#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/base/distribution_check.h"
#include "core/runtime/tensors.h"

namespace slideaug::trainer {

// The parameters of a FeatureDistribution. Every tensor is contiguous float32.
struct FeatureStatistics {
  // Each element of `bags` is a sample of one bag's rows, (rows, width). Rows whose norm is far
  // from the median are ignored, so the result describes the majority. Returns nullopt if all rows
  // are zero.
  static std::optional<FeatureStatistics> Estimate(std::span<const at::Tensor> bags);

  // Returns nullopt unless `text` is the result of ToString for features of `width`.
  static std::optional<FeatureStatistics> FromString(std::string_view text, int64_t width);
  // Returns the members' values, in order, in Base64.
  std::string ToString() const;

  FeatureDistribution ToDistribution() const;

  at::Tensor mean;                // (width)
  at::Tensor deviation;           // (width)
  at::Tensor axes;                // (width, FeatureDistribution::kAxisCount)
  at::Tensor variance_fractions;  // (FeatureDistribution::kAxisCount)
};

inline std::span<const float> GetFloats(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<float>(), static_cast<size_t>(tensor.numel())};
}

// Returns the Euclidean norm of each row.
at::Tensor ComputeRowNorms(const at::Tensor& rows);

}  // namespace slideaug::trainer
