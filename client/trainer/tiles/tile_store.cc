#include "client/trainer/tiles/tile_store.h"

#include "core/base/digest.h"
#include "core/base/parallel.h"
#include "core/io/images/codec.h"
#include "core/runtime/device.h"

namespace slideaug::trainer {

absl::StatusOr<TileStore> TileStore::Create(Cohort& cohort, int thread_count) {
  TileStore store;
  store.cohort_ = &cohort;
  store.versions_.resize(cohort.samples.size());
  const auto identify_tile = [&](int64_t sample_index) -> absl::Status {
    Sample& sample = cohort.samples[sample_index];
    if (sample.path.empty()) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(store.versions_[sample_index],
                          AnnotateStatus(sample.path.string(), FileVersion::FromPath(sample.path)));
    ABSL_ASSIGN_OR_RETURN(sample.digest, ComputeFileDigest(sample.path));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(
      ParallelFor(std::ssize(cohort.samples), ResolveThreadCount(thread_count), identify_tile));
  return store;
}

absl::StatusOr<RgbImage> TileStore::ReadTile(int sample_index) const {
  const Path& path = cohort_->samples[sample_index].path;
  absl::StatusOr<RgbImage> image = ReadImage(path);
  ABSL_RETURN_IF_ERROR(
      AnnotateStatus(path.string(), versions_[sample_index].ValidateUnchanged(path)));
  return image;
}

}  // namespace slideaug::trainer
