#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <opencv2/core.hpp>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace slideaug {

// A least-recently-used cache of decoded chunks. Thread-safe.
class ChunkCache {
 public:
  // The reader's identifier, the level, and the chunk's x and y.
  using Key = std::tuple<uint64_t, int, int, int>;

  explicit ChunkCache(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  // Calls `decode` unless `key` is cached. Concurrent callers with one key share one call. The
  // caller must not modify the result, whose size is at most `size_bytes`.
  absl::StatusOr<cv::Mat> GetOrDecode(const Key& key, int64_t size_bytes,
                                      absl::FunctionRef<absl::StatusOr<cv::Mat>()> decode);

 private:
  struct Entry {
    Key key;
    int64_t size_bytes = 0;
    std::once_flag decode_once;
    absl::StatusOr<cv::Mat> pixels;
  };
  using EntryList = std::list<std::shared_ptr<Entry>>;

  std::shared_ptr<Entry> FindOrInsertEntry(const Key& key, int64_t size_bytes);

  const int64_t capacity_bytes_;
  absl::Mutex mutex_;
  int64_t used_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  EntryList entries_ ABSL_GUARDED_BY(mutex_);  // Most recently used first.
  absl::flat_hash_map<Key, EntryList::iterator> entry_by_key_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace slideaug
