#pragma once

#include <vector>

#include "client/trainer/cohort/cohort.h"
#include "core/base/file_version.h"
#include "core/base/files.h"
#include "core/base/rgb_image.h"
#include "core/base/status.h"

namespace slideaug::trainer {

// Provides the tiles of a cohort by sample index. Thread-safe.
class TileStore {
 public:
  // Sets the digest of each sample that has a path. `cohort` must outlive the store.
  static absl::StatusOr<TileStore> Create(Cohort& cohort, int thread_count);

  // Fails if the file has changed since its digest was computed.
  absl::StatusOr<RgbImage> ReadTile(int sample_index) const;

  int64_t GetFileSizeBytes(int sample_index) const { return versions_[sample_index].size_bytes; }
  const Cohort& cohort() const { return *cohort_; }

 private:
  const Cohort* cohort_ = nullptr;
  std::vector<FileVersion> versions_;
};

}  // namespace slideaug::trainer
