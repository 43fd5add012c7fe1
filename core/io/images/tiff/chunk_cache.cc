#include "core/io/images/tiff/chunk_cache.h"

#include "core/base/status.h"

namespace slideaug {

absl::StatusOr<cv::Mat> ChunkCache::GetOrDecode(
    const Key& key, int64_t size_bytes, absl::FunctionRef<absl::StatusOr<cv::Mat>()> decode) {
  const std::shared_ptr<Entry> entry = FindOrInsertEntry(key, size_bytes);
  std::call_once(entry->decode_once, [&] {
    entry->pixels = ConvertExceptionsToStatus(absl::StatusCode::kDataLoss, decode);
  });
  return entry->pixels;
}

std::shared_ptr<ChunkCache::Entry> ChunkCache::FindOrInsertEntry(const Key& key,
                                                                 int64_t size_bytes) {
  const absl::MutexLock lock(mutex_);
  if (const auto match = entry_by_key_.find(key); match != entry_by_key_.end()) {
    entries_.splice(entries_.begin(), entries_, match->second);
    return entries_.front();
  }
  while (!entries_.empty() && used_bytes_ + size_bytes > capacity_bytes_) {
    used_bytes_ -= entries_.back()->size_bytes;
    entry_by_key_.erase(entries_.back()->key);
    entries_.pop_back();
  }
  entries_.push_front(std::make_shared<Entry>());
  entries_.front()->key = key;
  entries_.front()->size_bytes = size_bytes;
  entry_by_key_.emplace(key, entries_.begin());
  used_bytes_ += size_bytes;
  return entries_.front();
}

}  // namespace slideaug
