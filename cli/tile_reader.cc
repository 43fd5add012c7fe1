#include "cli/tile_reader.h"

#include <algorithm>

#include "core/runtime/device.h"

namespace slideaug {
namespace {

// Each thread reads ahead this far, and at least one tile. The slack keeps the other threads busy
// while the oldest tile is delayed.
constexpr size_t kReadAheadBytesPerThread = 1 << 20;
constexpr size_t kMaxReadAheadTilesPerThread = 4;

}  // namespace

// At least four threads, because they also wait for the disk.
TileReader::TileReader(const TileSet& tiles, std::vector<int64_t> tile_indices,
                       ErrorHandler on_read_error)
    : tiles_(tiles),
      tile_indices_(std::move(tile_indices)),
      on_read_error_(std::move(on_read_error)),
      thread_count_(
          std::min<size_t>(std::clamp(ResolveThreadCount(0), 4, 32), tile_indices_.size())) {
  workers_.reserve(thread_count_);
}

TileReader::~TileReader() {
  const absl::MutexLock lock(mutex_);
  is_stopping_ = true;
}

std::optional<IndexedTile> TileReader::operator()() {
  // Not in the constructor, where a failure to start a thread would skip the destructor.
  while (workers_.size() < thread_count_) workers_.emplace_back([this] { RunWorker(); });
  while (popped_count_ < tile_indices_.size()) {
    const uint64_t tile_index = tile_indices_[popped_count_];
    absl::StatusOr<Tile> tile = PopTile();
    if (tile.ok()) return IndexedTile{tile_index, *std::move(tile)};
    if (!on_read_error_(tile.status())) break;
  }
  return std::nullopt;
}

absl::StatusOr<Tile> TileReader::PopTile() {
  const auto is_ready = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !pending_tiles_.empty() && pending_tiles_.front().has_value();
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_ready));
  absl::StatusOr<Tile> tile = *std::move(pending_tiles_.front());
  pending_tiles_.pop_front();
  ++popped_count_;
  return tile;
}

void TileReader::RunWorker() {
  const auto can_proceed = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const size_t tiles_per_thread = std::clamp<size_t>(kReadAheadBytesPerThread / last_tile_bytes_,
                                                       1, kMaxReadAheadTilesPerThread);
    return is_stopping_ || pending_tiles_.size() < thread_count_ * tiles_per_thread;
  };
  while (true) {
    size_t position = 0;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&can_proceed));
      position = popped_count_ + pending_tiles_.size();
      if (is_stopping_ || position == tile_indices_.size()) return;
      pending_tiles_.emplace_back();
    }
    absl::StatusOr<Tile> tile = ConvertExceptionsToStatus(
        absl::StatusCode::kInternal, [&] { return tiles_.read_tile(tile_indices_[position]); });
    const absl::MutexLock lock(mutex_);
    if (tile.ok()) last_tile_bytes_ = std::max<size_t>(1, tile->bytes.size());
    pending_tiles_[position - popped_count_] = std::move(tile);
  }
}

}  // namespace slideaug
