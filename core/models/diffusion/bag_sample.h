#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "core/base/distribution_check.h"
#include "core/ops/row_block.h"

namespace slideaug {

// Collects the evenly spaced rows of one request for its distribution check. The rows depend only
// on their positions in the request, and not on its chunks. Thread-safe.
class BagSample {
 public:
  // `distribution` must outlive this object.
  BagSample(const FeatureDistribution& distribution, int64_t row_count);

  // The sampled rows of a chunk, which with the later chunks has `remaining_row_count` rows.
  RowSelection SelectRows(int64_t remaining_row_count, int64_t chunk_row_count) const;

  // Adds the selected rows of a chunk in host memory.
  void AddChunk(const RowBlock& rows, RowSelection selection);

  // OK until every sampled row has been added.
  absl::Status GetStatus() const;

 private:
  const int64_t stride_;
  mutable absl::Mutex mutex_;
  DistributionCheck check_ ABSL_GUARDED_BY(mutex_);
  int64_t missing_row_count_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace slideaug
