#include "client/trainer/mil/bag_distribution.h"

#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/trainer/mil/feature_statistics.h"
#include "core/base/array.h"
#include "core/base/parallel.h"
#include "core/base/random.h"
#include "core/io/bags/bag.h"
#include "core/runtime/aten.h"

namespace slideaug::trainer {

namespace {

// The metadata key of a classifier's FeatureStatistics.
constexpr const char* kStatisticsKey = "feature_subspace";

constexpr int64_t kMaxSampledBagCount = 96;
// More than DistributionCheck needs, since the median norm of heavy-tailed rows converges slowly.
constexpr int64_t kMaxCheckedRowCount = 256;
constexpr std::string_view kOverrideRemedy =
    ", or pass --skip-distribution-check to use it as it is";

std::vector<int64_t> SampleRowIndices(int64_t row_count) {
  return SampleRandomIndices(/*key=*/0, DistributionCheck::kSampleRowCount, row_count);
}

at::Tensor SampleRows(const at::Tensor& features) {
  return features.index_select(0, at::tensor(SampleRowIndices(features.size(0))));
}

std::vector<int64_t> SampleBagIndices(int64_t bag_count) {
  return SampleRandomIndices(/*key=*/0, kMaxSampledBagCount, bag_count);
}

}  // namespace

absl::StatusOr<BagDistribution> BagDistribution::EstimateFromCohort(std::span<const Path> bag_paths,
                                                                    int64_t width,
                                                                    int thread_count) {
  const std::vector<int64_t> bag_indices = SampleBagIndices(std::ssize(bag_paths));
  std::vector<std::vector<float>> values_by_bag(bag_indices.size());
  ABSL_RETURN_IF_ERROR(
      ParallelFor(std::ssize(bag_indices), thread_count, [&](int64_t index) -> absl::Status {
        ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(bag_paths[bag_indices[index]]));
        if (bag.width() != width) return absl::OkStatus();
        ABSL_ASSIGN_OR_RETURN(const std::string rows,
                              bag.features.ReadRows(SampleRowIndices(bag.row_count())));
        values_by_bag[index] = ToFloats(bag.features.dtype, rows);
        return absl::OkStatus();
      }));
  std::vector<at::Tensor> bags;
  bags.reserve(values_by_bag.size());
  for (const std::vector<float>& values : values_by_bag)
    bags.push_back(at::tensor(values).view({std::ssize(values) / width, width}));
  BagDistribution distribution;
  distribution.reference_ =
      FeatureStatistics::Estimate(bags).transform(&FeatureStatistics::ToDistribution);
  return distribution;
}

std::map<std::string, std::string> BagDistribution::ComputeClassifierMetadata(
    int64_t bag_count, absl::FunctionRef<at::Tensor(int64_t)> load_features) {
  std::vector<at::Tensor> bags;
  for (const int64_t bag_index : SampleBagIndices(bag_count))
    bags.push_back(SampleRows(load_features(bag_index)));
  const std::optional<FeatureStatistics> statistics = FeatureStatistics::Estimate(bags);
  if (!statistics) return {};
  return {{kStatisticsKey, statistics->ToString()}};
}

BagDistribution BagDistribution::FromClassifier(const ModelFile& classifier) {
  const auto read_floats = [&](const char* name) {
    return ToFloats(classifier.tensors.at(name).dtype, classifier.tensors.at(name).bytes);
  };
  const std::vector<float> mean = read_floats("input.mean");
  const std::optional<FeatureStatistics> statistics =
      FeatureStatistics::FromString(classifier.GetMetadata(kStatisticsKey), std::ssize(mean));
  BagDistribution distribution;
  // A classifier of 0.3.0 has only its standardization, which is not robust and has no axes.
  distribution.reference_ = statistics ? statistics->ToDistribution()
                                       : FeatureDistribution(mean, read_floats("input.scale"));
  return distribution;
}

absl::Status BagDistribution::ValidateNoExtremeRow(const at::Tensor& features) const {
  if (!reference_) return absl::OkStatus();
  const auto row_index = ComputeRowNorms(features).argmax().item<int64_t>();
  const std::span<const float> row = GetFloats(features[row_index]);
  if (!reference_->IsExtremeRow(row)) return absl::OkStatus();
  return MakeInvalidArgumentError(
      absl::StrFormat("the norm of row %d is %.2g times that of the training features", row_index,
                      reference_->ComputeRelativeNorm(row)),
      "; remove the row or extract the bag again", kOverrideRemedy);
}

absl::Status BagDistribution::ValidateBag(const at::Tensor& features) const {
  if (!reference_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(ValidateNoExtremeRow(features));
  DistributionCheck check(*reference_);
  for (const int64_t row_index :
       SampleRandomIndices(/*key=*/0, kMaxCheckedRowCount, features.size(0)))
    check.AddRow(GetFloats(features[row_index]));
  absl::Status status = check.GetStatus();
  if (status.ok()) return status;
  return MakeInvalidArgumentError(
      status.message(), "; extract the bag with the encoder and normalisation of the training bags",
      kOverrideRemedy);
}

}  // namespace slideaug::trainer
