#include "core/models/diffusion/bag_sample.h"

#include "core/base/status.h"

namespace slideaug {

BagSample::BagSample(const FeatureDistribution& distribution, int64_t row_count)
    : stride_(1 + row_count / DistributionCheck::kSampleRowCount),
      check_(distribution),
      missing_row_count_((row_count + stride_ - 1) / stride_) {}

RowSelection BagSample::SelectRows(int64_t remaining_row_count, int64_t chunk_row_count) const {
  const int64_t first_offset = (remaining_row_count - 1) % stride_;
  return {first_offset, stride_, (chunk_row_count - first_offset + stride_ - 1) / stride_};
}

void BagSample::AddChunk(const RowBlock& rows, RowSelection selection) {
  const absl::MutexLock lock(mutex_);
  for (int64_t index = 0; index < selection.count; ++index) {
    const std::byte* row =
        rows.input + (selection.first_offset + index * selection.stride) * rows.GetRowBytes();
    check_.AddRow(ToFloats(
        rows.dtype, std::string_view(reinterpret_cast<const char*>(row), rows.GetRowBytes())));
  }
  missing_row_count_ -= selection.count;
}

absl::Status BagSample::GetStatus() const {
  const absl::MutexLock lock(mutex_);
  absl::Status status = missing_row_count_ > 0 ? absl::OkStatus() : check_.GetStatus();
  if (status.ok()) return status;
  return MakeInvalidArgumentError(
      "the bag does not match the model: ", status.message(),
      "; train a denoiser on these features with train-denoiser, or if the difference is "
      "intended, pass --skip-distribution-check (skip_distribution_check in a client)");
}

}  // namespace slideaug
