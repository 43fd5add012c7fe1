#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "cli/tile_set.h"

namespace slideaug {

// A TileSource that reads the tiles of a TileSet ahead, on all cores.
class TileReader {
 public:
  // Receives the error of an unreadable tile. Returns true to skip the tile, or false to end the
  // stream.
  using ErrorHandler = std::function<bool(const absl::Status&)>;

  // Reads the tiles at `tile_indices`, in that order. `tiles` must outlive this object.
  TileReader(const TileSet& tiles, std::vector<int64_t> tile_indices, ErrorHandler on_read_error);
  // Waits for the reads in progress, and starts no others.
  ~TileReader();
  TileReader(const TileReader&) = delete;
  TileReader& operator=(const TileReader&) = delete;

  std::optional<IndexedTile> operator()();

 private:
  void RunWorker();
  absl::StatusOr<Tile> PopTile();

  const TileSet& tiles_;
  const std::vector<int64_t> tile_indices_;
  const ErrorHandler on_read_error_;
  const size_t thread_count_;

  absl::Mutex mutex_;
  // The tiles that have been started and not popped. An element is empty while it is being read.
  std::deque<std::optional<absl::StatusOr<Tile>>> pending_tiles_ ABSL_GUARDED_BY(mutex_);
  size_t popped_count_ = 0;  // Written under `mutex_`, and only by the consumer.
  size_t last_tile_bytes_ ABSL_GUARDED_BY(mutex_) = SIZE_MAX;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> workers_;
};

}  // namespace slideaug
