#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "core/engine/shared_gpu.h"
#include "proto/shared_memory.h"
#include "slideaug/v1/shared_memory.pb.h"

namespace slideaug {

// The shared memory regions of the clients on this host, as slideaug/v1/shared_memory.proto defines
// them. Thread-safe. Must outlive every buffer that it returns.
//
// One thread, started by the first reservation, serves the Unix socket. It alone maps, allocates
// and frees regions, because that can wait for a GPU; no public method waits for it.
class RegionRegistry {
 public:
  // One owner may hold a quarter of each limit on bytes.
  struct Options {
    int64_t max_host_bytes = 0;
    int64_t max_gpu_bytes = 0;
    std::vector<SharedGpu> gpus;
    // Receives each change in the bytes of attached regions.
    std::function<void(bool is_gpu, int64_t byte_count)> on_size_change;
  };

  // Each region holds a file descriptor.
  static constexpr int kMaxRegionCount = 256;
  static constexpr int kMaxRegionCountPerOwner = 32;

  explicit RegionRegistry(Options options);
  ~RegionRegistry();

  // `owner` identifies an authenticated caller.
  absl::StatusOr<v1::ReserveRegionResponse> ReserveRegion(const v1::ReserveRegionRequest& request,
                                                          const std::string& owner)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns nullopt unless `owner` has attached this region. The memory stays valid, and counts
  // against the limits, while any slice of the buffer exists.
  std::optional<Buffer> FindRegion(const std::string& region_id, const std::string& owner)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // Keeps later streams from using a region that the tasks of a failed stream may still write to.
  void RevokeRegion(const std::string& region_id) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Region;
  struct Connection;

  absl::Status CheckLimits(const Region& new_region) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status StartListening() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These run on `thread_`.
  void ServeSocket(const std::stop_token& stop_token) ABSL_LOCKS_EXCLUDED(mutex_);
  std::shared_ptr<Region> AttachRegion(FileDescriptor socket) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status CreateMemory(Region& region, const FileDescriptor& file,
                            v1::AttachedRegion& reply) const;
  void DetachRegion(Region& region) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns whether any detached region is still in use.
  bool FreeUnusedRegions() ABSL_LOCKS_EXCLUDED(mutex_);

  const Options options_;
  const std::string host_id_ = ReadHostId();
  const std::string socket_name_;
  FileDescriptor listener_;    // Constant once `thread_` runs.
  FileDescriptor stop_event_;  // Likewise.

  absl::Mutex mutex_;
  // By identifier, from the reservation until the memory is freed.
  absl::flat_hash_map<std::string, std::shared_ptr<Region>> regions_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace slideaug
