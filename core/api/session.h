#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "core/api/model_info.h"
#include "core/api/pixel_chunk.h"
#include "core/api/requests.h"
#include "core/base/buffer.h"

// The engine's interface to a transport.

namespace slideaug {

// Consecutive whole rows of a bag. Only a chunk in device memory may exceed kMaxChunkBytes.
struct RowChunk {
  Buffer input;
  // Receives the augmented rows, and has the size of `input`. It may be the same buffer.
  Buffer output;
  // For rows sampled from a bag, their indices in that bag. Empty otherwise.
  std::vector<int64_t> row_indices;
};

struct TileChunk {
  uint64_t index = 0;
  Tile tile;
};

// The unit of input to a session: rows for a BagRequest, and tiles for the other requests. Another
// process may write to the buffers of a chunk at any time, so no check may rely on their contents.
using Chunk = std::variant<RowChunk, TileChunk, PixelChunk>;

struct ChunkResult {
  uint64_t first_index = 0;  // Of the chunk's first row, or of the tile.
  int64_t item_count = 1;    // Rows or tiles.
  // An error affects only this chunk; `rows`, `tile` and `parameters` are then unspecified.
  absl::Status status;
  // The written part of the chunk's output, or for a TileChunk a float32 feature row for each view.
  Buffer rows;
  Tile tile;                           // For a PixelChunk, only its size is set.
  int64_t style_index = 0;             // -1 if the tile skipped the style step of its view.
  std::vector<float> parameters;       // The values drawn for each view of each tile.
  std::vector<int64_t> style_indices;  // For a PixelChunk, the `style_index` of each tile.
  // Counts the result against the engine's memory budget until it is destroyed.
  std::shared_ptr<void> reservation;
};

using RequestOptions = std::variant<BagRequest, TileOptions, EmbedOptions>;

struct SessionOptions {
  RequestOptions request;
  // If set, the session reads its chunks from this file under the data root. The file then
  // determines a BagRequest's dtype, width and rows.
  std::optional<ServerFile> file;
  // Sessions with the same identifier share one caller's part of the device.
  std::string caller_id;
  // Set if the chunks will be in the memory of this GPU, which must be one of the engine's.
  std::optional<int> device_index;
};

// Describes the file that a session reads. proto/slideaug/v1/file.proto documents the fields.
struct FileContents {
  int64_t total_count = 0;
  std::vector<int64_t> sampled_indices;
  std::vector<double> coords;
  std::string identity;

  // For a bag.
  DType dtype = DType::kFloat32;
  int64_t width = 0;
  std::string encoder;
  std::string hdf5_template;
  std::vector<std::string> omitted_objects;

  // For a slide.
  std::optional<TileGrid> grid;  // Its `corners` are empty.
};

// What the engine resolved for a request. The pointers are valid while the session exists.
struct SessionInfo {
  const ModelInfo* model = nullptr;
  const ModelInfo* style_model = nullptr;  // For EmbedOptions whose views include the style.
  uint64_t seed = 0;
  std::optional<View> bag_view;  // Set if one view was drawn for the whole bag.
  std::vector<View> tile_views;  // The views of a request for tiles.
  const FileContents* file = nullptr;
};

// One request in the engine: chunks go in, and their results come out in the same order.
//
// No method blocks. When a Poll method has nothing to return, wait for the callback that was given
// to Engine::OpenSession. After a method returns an error, only the destructor may be called. Not
// thread-safe. Must be destroyed before the engine.
class Session {
 public:
  // Cancels the chunks that have not started. A running chunk keeps its buffers until it finishes.
  virtual ~Session() = default;

  // Returns null while the session's file is being opened.
  virtual absl::StatusOr<const SessionInfo*> PollInfo() = 0;

  // Memory for a RowChunk that the session's device reads without another host copy.
  virtual Buffer AllocateBuffer(size_t byte_count) const = 0;

  // Whether the caller should submit another chunk now. This is the backpressure signal.
  virtual bool HasCapacity() const = 0;

  // An invalid tile is not an error here: its result carries the status.
  virtual absl::Status SubmitChunk(Chunk chunk) = 0;

  // Declares the end of the input. Fails if fewer rows were submitted than the request announced,
  // or if the bag does not match the model's distribution; discard its results then.
  virtual absl::Status CloseInput() = 0;

  // Returns the result of the oldest chunk, or nullopt if that is not ready.
  virtual absl::StatusOr<std::optional<ChunkResult>> PollResult() = 0;

  // Whether PollResult will return another result without further input.
  virtual bool HasPendingResults() const = 0;
};

}  // namespace slideaug
