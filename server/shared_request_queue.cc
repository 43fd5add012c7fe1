#include "server/shared_request_queue.h"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "proto/convert.h"
#include "proto/shared_memory.h"
#include "proto/transport.h"

namespace slideaug {
namespace {

constexpr int64_t kMaxSharedTileCount = 4096;

// The largest chunk, which depends on the device that reads it.
struct ChunkLimit {
  int64_t row_bytes;
  int64_t tile_count;
};

ChunkLimit GetChunkLimit(const Buffer& region) {
  switch (region.GetMemoryKind()) {
    case MemoryKind::kHost: return {.row_bytes = 1 << 20, .tile_count = 1};
    case MemoryKind::kPinned: return {.row_bytes = kMaxChunkBytes, .tile_count = 8};
    case MemoryKind::kDevice: return {.row_bytes = 64 << 20, .tile_count = 64};
  }
  std::unreachable();
}

int64_t GetChunkRowCount(const Buffer& region, int64_t row_count, int64_t row_bytes) {
  const int64_t max_bytes = GetChunkLimit(region).row_bytes;
  if (region.GetMemoryKind() != MemoryKind::kHost)
    return std::max<int64_t>(1, max_bytes / row_bytes);
  // A CPU runs a chunk on one core, and the rows that the region holds must occupy many cores.
  static const int64_t kGroupCount = std::clamp(std::thread::hardware_concurrency() / 4, 1U, 4U);
  return ComputeChunkRowCount(std::min(row_count, region.byte_count() / row_bytes) / kGroupCount,
                              row_bytes, max_bytes);
}

absl::StatusOr<Buffer> SliceRegion(const Buffer& region, const v1::RegionRange& range,
                                   const char* field_name) {
  if (region.byte_count() == 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        field_name, " requires a header whose region_id this caller has attached to this server"));
  }
  if (range.offset() >= 0 && range.offset() % kRangeAlignment == 0 && range.length() > 0 &&
      range.length() <= region.byte_count() - range.offset())
    return region.Slice(range.offset(), range.length());
  return MakeInvalidArgumentError(field_name, " must be a non-empty range within the region's ",
                                  region.byte_count(), " bytes, at a multiple of ", kRangeAlignment,
                                  "; got offset ", range.offset(), " and length ", range.length());
}

absl::StatusOr<DType> ParsePixelType(v1::ElementType element_type) {
  if (element_type == v1::ELEMENT_TYPE_UINT8) return DType::kUInt8;
  return AnnotateStatus("shared_tiles that are not uint8", FromProto(element_type));
}

}  // namespace

SharedRequestQueue::SharedRequestQueue(Buffer region, const RequestOptions& request)
    : region_(std::move(region)), is_embedding_(std::holds_alternative<EmbedOptions>(request)) {
  if (const auto* bag = std::get_if<BagRequest>(&request))
    bag_ = {.dtype = bag->dtype, .width = bag->width, .rows = bag->rows};
}

absl::Status SharedRequestQueue::SplitRows(const v1::RegionRange& range) {
  ABSL_ASSIGN_OR_RETURN(const Buffer rows, SliceRegion(region_, range, "shared_rows"));
  ABSL_ASSIGN_OR_RETURN(const int64_t row_bytes, ByteSize(bag_.dtype, std::array{bag_.width}));
  if (row_bytes == 0 || range.length() % row_bytes != 0 || range.length() / row_bytes > bag_.rows) {
    return MakeInvalidArgumentError("shared_rows must hold at most ", bag_.rows,
                                    " complete rows of ", row_bytes, " bytes; got ", range.length(),
                                    " bytes");
  }
  const int64_t chunk_bytes = row_bytes * GetChunkRowCount(region_, bag_.rows, row_bytes);
  for (int64_t offset = 0; offset < range.length(); offset += chunk_bytes) {
    const Buffer chunk = rows.Slice(offset, std::min(chunk_bytes, range.length() - offset));
    chunks_.emplace_back(RowChunk{chunk, chunk});
  }
  requests_.push_back({.item_count = range.length() / row_bytes});
  return absl::OkStatus();
}

absl::Status SharedRequestQueue::SplitTiles(const v1::SharedTiles& tiles) {
  const int64_t tile_count = tiles.tile_count();
  if (tile_count < 1 || tile_count > kMaxSharedTileCount) {
    return MakeInvalidArgumentError("tile_count must be in [1, ", kMaxSharedTileCount, "]; got ",
                                    tile_count);
  }
  ABSL_ASSIGN_OR_RETURN(const Buffer input, SliceRegion(region_, tiles.input(), "input"));
  ABSL_ASSIGN_OR_RETURN(const Buffer output, SliceRegion(region_, tiles.output(), "output"));
  if (tiles.input().offset() < tiles.output().offset() + output.byte_count() &&
      tiles.output().offset() < tiles.input().offset() + input.byte_count())
    return MakeInvalidArgumentError("input and output must not overlap");
  ABSL_ASSIGN_OR_RETURN(const DType dtype, ParsePixelType(tiles.element_type()));
  ABSL_ASSIGN_OR_RETURN(
      const int64_t expected_bytes,
      ByteSize(dtype, std::array<int64_t, 4>{tile_count, tiles.height(), tiles.width(), 3}));
  if (input.byte_count() != expected_bytes) {
    return MakeInvalidArgumentError("input.length must be the size of the tiles (", expected_bytes,
                                    " bytes); got ", input.byte_count());
  }
  if (const int64_t multiple = tile_count * Info(is_embedding_ ? DType::kFloat32 : dtype).size;
      output.byte_count() % multiple != 0) {
    return MakeInvalidArgumentError(
        "output.length must be a multiple of tile_count times the element size (", multiple,
        "); got ", output.byte_count());
  }

  const int64_t max_count = GetChunkLimit(region_).tile_count;
  for (int64_t first_index = 0; first_index < tile_count; first_index += max_count) {
    const int64_t count = std::min(max_count, tile_count - first_index);
    const auto slice_tiles = [&](const Buffer& buffer) {
      const int64_t tile_bytes = buffer.byte_count() / tile_count;
      return buffer.Slice(first_index * tile_bytes, count * tile_bytes);
    };
    chunks_.emplace_back(PixelChunk{.first_index = tiles.first_index() + first_index,
                                    .tile_count = count,
                                    .size = {tiles.width(), tiles.height()},
                                    .format = {dtype, tiles.channels_first()},
                                    .input = slice_tiles(input),
                                    .output = slice_tiles(output)});
  }
  requests_.push_back({.item_count = tile_count, .output_bytes = output.byte_count()});
  return absl::OkStatus();
}

Chunk SharedRequestQueue::PopChunk() {
  Chunk chunk = std::move(chunks_.front());
  chunks_.pop_front();
  return chunk;
}

bool SharedRequestQueue::PopUnsharedRequest() {
  // A session that reads a file has results without requests.
  if (requests_.empty()) return true;
  if (requests_.front().item_count > 0) return false;
  requests_.pop_front();
  return true;
}

bool SharedRequestQueue::PopRequestIfComplete(int64_t item_count) {
  if (item_count < requests_.front().item_count) return false;
  requests_.pop_front();
  return true;
}

absl::StatusOr<bool> SharedRequestQueue::MergeRows(const ChunkResult& result,
                                                   v1::BagChunk& response) {
  ABSL_RETURN_IF_ERROR(result.status);
  if (response.shared_row_count() == 0)
    response.set_first_row(static_cast<int64_t>(result.first_index));
  response.set_shared_row_count(response.shared_row_count() + result.item_count);
  return PopRequestIfComplete(response.shared_row_count());
}

absl::StatusOr<bool> SharedRequestQueue::MergeTiles(const ChunkResult& result,
                                                    v1::SharedTilesResult& response) {
  if (response.tile_count() == 0) response.set_first_index(result.first_index);
  response.set_tile_count(response.tile_count() + result.item_count);
  if (!result.status.ok()) {
    if (!response.has_error()) *response.mutable_error() = ToTileError(result.status);
    return PopRequestIfComplete(response.tile_count());
  }
  // A larger range would leave gaps between the results of the chunks.
  const PendingRequest& request = requests_.front();
  if (const int64_t byte_count = result.rows.byte_count() / result.item_count * request.item_count;
      byte_count != request.output_bytes) {
    return MakeInvalidArgumentError("output.length must be the size of the results (", byte_count,
                                    " bytes); got ", request.output_bytes);
  }
  response.set_width(result.tile.size.width);
  response.set_height(result.tile.size.height);
  response.mutable_style_indices()->Add(result.style_indices.begin(), result.style_indices.end());
  response.mutable_parameters()->Add(result.parameters.begin(), result.parameters.end());
  return PopRequestIfComplete(response.tile_count());
}

}  // namespace slideaug
