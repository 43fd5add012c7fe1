#pragma once

#include <concepts>
#include <cstdint>
#include <deque>

#include "core/api/session.h"
#include "slideaug/v1/bag.pb.h"
#include "slideaug/v1/tile.pb.h"

namespace slideaug {

// The requests of one stream that await their responses. A request that refers to a shared memory
// region becomes several chunks, so that it is scheduled like any other input, and their results
// are merged into one response. An error ends the stream. Not thread-safe.
class SharedRequestQueue {
 public:
  // `region` is empty if the stream has none.
  SharedRequestQueue(Buffer region, const RequestOptions& request);

  // Returns whether `request` refers to the region, in which case PopChunk returns its chunks.
  template <typename Request>
  absl::StatusOr<bool> PushRequest(const Request& request) {
    absl::Status status;
    if constexpr (std::same_as<Request, v1::AugmentBagRequest>) {
      if (request.has_shared_rows()) status = SplitRows(request.shared_rows());
    } else if (request.has_shared_tiles()) {
      status = SplitTiles(request.shared_tiles());
    }
    if (!status.ok()) return status;
    if (chunks_.empty()) requests_.emplace_back();
    return !chunks_.empty();
  }

  // Requires HasChunks, which must be false at the next PushRequest.
  Chunk PopChunk();
  bool HasChunks() const { return !chunks_.empty(); }

  // Call it for each result. Returns false if the result must go to MergeResult.
  bool PopUnsharedRequest();

  // Returns whether `response`, which was empty at the request's first result, is now complete.
  template <typename Response>
  absl::StatusOr<bool> MergeResult(const ChunkResult& result, Response& response) {
    if constexpr (std::same_as<Response, v1::AugmentBagResponse>) {
      return MergeRows(result, *response.mutable_chunk());
    } else {
      return MergeTiles(result, *response.mutable_shared_tiles());
    }
  }

 private:
  struct PendingRequest {
    int64_t item_count = 0;  // Rows or tiles in the region; 0 if the request held its data.
    int64_t output_bytes = 0;
  };

  absl::Status SplitRows(const v1::RegionRange& range);
  absl::Status SplitTiles(const v1::SharedTiles& tiles);
  absl::StatusOr<bool> MergeRows(const ChunkResult& result, v1::BagChunk& response);
  absl::StatusOr<bool> MergeTiles(const ChunkResult& result, v1::SharedTilesResult& response);
  bool PopRequestIfComplete(int64_t item_count);

  const Buffer region_;
  const bool is_embedding_;
  BagRequest bag_;  // Without its options.
  std::deque<Chunk> chunks_;
  std::deque<PendingRequest> requests_;
};

}  // namespace slideaug
