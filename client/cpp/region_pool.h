#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/shared_region.h"
#include "slideaug/v1/augmentation.grpc.pb.h"

namespace slideaug {

// The idle regions of one server address. After a failure to attach a kind of region, it suspends
// that kind for a while, so that calls to a remote server do not pay for the attempt. Thread-safe.
class RegionPool {
 public:
  // A host region fits in a CPU's last-level cache. A GPU region holds a typical bag in each half,
  // because every round trip switches the GPU between two processes.
  static constexpr int64_t kHostRegionBytes = 8 << 20;
  static constexpr int64_t kGpuRegionBytes = 64 << 20;

  explicit RegionPool(std::string token) : token_(std::move(token)) {}

  // Returns a region on `gpu`, or in host memory if that is null. Returns null if there is none.
  std::unique_ptr<SharedRegion> AcquireRegion(v1::Augmentation::Stub& stub, const Gpu* gpu,
                                              absl::Time deadline) ABSL_LOCKS_EXCLUDED(mutex_);

  // Keeps `region` if its state is kIdle, and closes it otherwise.
  void ReleaseRegion(std::unique_ptr<SharedRegion> region) ABSL_LOCKS_EXCLUDED(mutex_);

  // False if the last attempt to attach this kind of region failed, and none is idle.
  bool ExpectsRegion(const Gpu* gpu) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Kind {
    std::vector<std::unique_ptr<SharedRegion>> idle_regions;
    absl::Time resume_time = absl::InfinitePast();
  };

  void SetResumeTime(const std::string& gpu_uuid, absl::Time time) ABSL_LOCKS_EXCLUDED(mutex_);

  const std::string token_;
  absl::Mutex mutex_;
  // By the GPU's UUID, which is empty for host memory.
  absl::flat_hash_map<std::string, Kind> kinds_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace slideaug
