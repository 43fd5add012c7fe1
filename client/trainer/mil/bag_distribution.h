#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "core/base/distribution_check.h"
#include "core/base/files.h"
#include "core/base/status.h"
#include "core/io/weights/model_file.h"
#include "core/runtime/tensors.h"

namespace slideaug::trainer {

// Applies core/base/distribution_check.h to whole bags. Every tensor is contiguous float32 (rows,
// width). Errors include the remedy but not the path. Immutable.
class BagDistribution {
 public:
  // `classifier` must have passed MilNetwork::FromModelFile.
  static BagDistribution FromClassifier(const ModelFile& classifier);

  // Returns the metadata for FromClassifier, estimated from a sample of the `bag_count` training
  // bags. `load_features` takes an index in [0, bag_count).
  static std::map<std::string, std::string> ComputeClassifierMetadata(
      int64_t bag_count, absl::FunctionRef<at::Tensor(int64_t)> load_features);

  // Estimates the distribution of the majority of `bag_paths` from a sample of those whose width is
  // `width`.
  static absl::StatusOr<BagDistribution> EstimateFromCohort(std::span<const Path> bag_paths,
                                                            int64_t width, int thread_count);

  // Accepts every bag.
  BagDistribution() = default;

  absl::Status ValidateNoExtremeRow(const at::Tensor& features) const;
  // Includes ValidateNoExtremeRow.
  absl::Status ValidateBag(const at::Tensor& features) const;

 private:
  std::optional<FeatureDistribution> reference_;
};

}  // namespace slideaug::trainer
