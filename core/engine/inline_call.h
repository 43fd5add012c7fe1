#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "core/engine/prepared_request.h"
#include "core/runtime/borrowed_device.h"

namespace slideaug {

struct InlineCallOptions {
  int thread_count = 1;
  // Called on the calling thread between batches, at most every 20 ms. An error ends the call.
  absl::FunctionRef<absl::Status()> check_cancellation = absl::OkStatus;
};

// The chunks of a call, all in host memory.
struct ChunkSource {
  int64_t chunk_count = 0;
  // Thread-safe.
  absl::FunctionRef<absl::StatusOr<Chunk>(int64_t index)> get_chunk;
  bool is_expensive = false;  // Whether `get_chunk` should run on all threads.
};

using ResultConsumer = absl::FunctionRef<void(ChunkResult&)>;

// Takes the chunks of `source` through the stages of core/models/model.h, on the calling thread and
// its OpenMP team. Passes the results to `consume_result` in order, and returns the first error.
// Only a few chunks for each thread are in memory at a time.
absl::Status RunInlineCall(const PreparedRequest& request, const ChunkSource& source,
                           ResultConsumer consume_result, BorrowedDevice& device,
                           const InlineCallOptions& options);

}  // namespace slideaug
