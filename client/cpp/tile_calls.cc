// The Client methods that use the StylizeTile and EmbedSlide RPCs, which return one result per
// tile.

#include <algorithm>
#include <concepts>
#include <cstring>
#include <deque>
#include <stop_token>
#include <utility>

#include "client/cpp/connection_pool.h"
#include "client/cpp/streaming_call.h"
#include "core/base/random.h"
#include "proto/convert.h"
#include "proto/transport.h"

namespace slideaug {
namespace {

constexpr auto kStylizeTileMethod = &v1::Augmentation::Stub::PrepareAsyncStylizeTile;
constexpr auto kEmbedSlideMethod = &v1::Augmentation::Stub::PrepareAsyncEmbedSlide;

// Moves the image out of `tile`.
StylizedTile ExtractResult(v1::StylizedTile& tile) {
  return {.index = tile.index(),
          .style_index = tile.style_index(),
          .tile = tile.has_image() ? FromProto(std::move(*tile.mutable_image()))
                                   : FromTileError(tile.error()),
          .parameters = {tile.parameters().begin(), tile.parameters().end()}};
}

EmbeddedTile ExtractResult(const v1::EmbeddedTile& tile) {
  EmbeddedTile result;
  result.index = tile.index();
  result.parameters.assign(tile.parameters().begin(), tile.parameters().end());
  if (tile.has_features()) {
    result.features = ToFloats(DType::kFloat32, tile.features());
  } else {
    result.features = FromTileError(tile.error());
  }
  return result;
}

// Returns the size of the result if `tile` can go through a host region. Other tiles may be invalid
// or exceed a limit when scaled, which in a region would fail the stream instead of the tile.
std::optional<ImageSize> GetSharedResultSize(const v1::TileHeader& header, const Tile& tile) {
  constexpr int64_t kMaxPixelCount = RegionPool::kHostRegionBytes / 4 / 3;
  const int side = header.output_size();
  const ImageSize size = side == 0 ? tile.size : ImageSize{side, side};
  if (tile.encoding != ImageEncoding::kRgb || tile.size.width <= 0 ||
      tile.size.width != tile.size.height ||
      std::max(tile.size.pixels(), size.pixels()) > kMaxPixelCount ||
      std::ssize(tile.bytes) != tile.size.pixels() * 3)
    return std::nullopt;
  return size;
}

// A tile's range holds its result, followed by its input.
Production WriteSharedTile(const IndexedTile& indexed_tile, ImageSize result_size,
                           SharedRegion& region, v1::StylizeTileRequest& request) {
  const Tile& tile = indexed_tile.tile;
  const int64_t output_bytes = result_size.pixels() * 3;
  const int64_t input_offset = AlignRangeOffset(output_bytes);
  const std::optional<int64_t> offset = region.AllocateRange(input_offset + std::ssize(tile.bytes));
  if (!offset) return Production::kWait;
  std::memcpy(region.GetAddress(*offset + input_offset), tile.bytes.data(), tile.bytes.size());
  v1::SharedTiles& message = *request.mutable_shared_tiles();
  message.set_first_index(indexed_tile.index);
  message.set_tile_count(1);
  message.set_width(tile.size.width);
  message.set_height(tile.size.height);
  message.set_element_type(v1::ELEMENT_TYPE_UINT8);
  SetRange(*offset + input_offset, std::ssize(tile.bytes), *message.mutable_input());
  SetRange(*offset, output_bytes, *message.mutable_output());
  return Production::kRequest;
}

// Replaces a SharedTilesResult with the response that holds the same tile.
absl::Status ReadSharedTile(SharedRegion& region, v1::StylizeTileResponse& response) {
  v1::SharedTilesResult result = std::move(*response.mutable_shared_tiles());
  const std::optional<SharedRegion::Range> range = region.FreeOldestRange();
  const ImageSize size{result.width(), result.height()};
  if (!range || size.pixels() < 0 || size.pixels() > range->byte_count / 3)
    return absl::DataLossError("the server returned a tile that is not in the region");
  v1::StylizedTile& tile = *response.mutable_tile();
  tile.set_index(result.first_index());
  if (result.has_error()) {
    *tile.mutable_error() = result.error();
    return absl::OkStatus();
  }
  if (result.style_indices_size() > 0) tile.set_style_index(result.style_indices(0));
  *tile.mutable_parameters() = std::move(*result.mutable_parameters());
  const auto* pixels = reinterpret_cast<const char*>(region.GetAddress(range->offset));
  *tile.mutable_image() = ToProto(Tile::Raw({size, std::string(pixels, size.pixels() * 3)}));
  return absl::OkStatus();
}

// Requires one result, in order, for each tile from `source` or from the file in `header`. Tiles
// are retained until their result arrives, so that a retry can send them again. `sink` receives the
// Accepted message with each result.
template <typename Request, typename Response, typename Header, typename Sink>
absl::StatusOr<v1::Accepted> StreamTiles(ConnectionPool& pool,
                                         StreamingMethod<Request, Response> method, Header header,
                                         TileSource source, const Sink& sink,
                                         std::stop_token stop_token = {}) {
  if (!header.randomness().has_seed()) header.mutable_randomness()->set_seed(GenerateSeed());
  Request header_request;
  *header_request.mutable_header() = std::move(header);
  if (const size_t header_bytes = header_request.ByteSizeLong(); header_bytes > kMaxMessageBytes) {
    return MakeInvalidArgumentError("the styles of a call must total at most ",
                                    kMaxMessageBytes >> 20, " MiB; got ", header_bytes,
                                    " bytes; load them on the server with --styles");
  }

  // An encoder needs more tiles in flight than a region holds, and gains little from one.
  constexpr bool kMayUseRegion = std::same_as<Header, v1::TileHeader>;
  SharedRegion* region = nullptr;  // Of the current attempt.
  std::deque<IndexedTile> pending_tiles;
  size_t sent_count = 0;  // Leading entries of `pending_tiles` that the current attempt has sent.
  bool source_exhausted = false;
  const auto produce_request = [&](Request& request) {
    if (sent_count == pending_tiles.size()) {
      std::optional<IndexedTile> next_tile = source_exhausted ? std::nullopt : source();
      source_exhausted = !next_tile;
      if (source_exhausted) return Production::kEnd;
      pending_tiles.push_back(*std::move(next_tile));
    }
    const IndexedTile& tile = pending_tiles[sent_count];
    if constexpr (kMayUseRegion) {
      if (const auto size = GetSharedResultSize(header_request.header(), tile.tile);
          size && region) {
        const Production production = WriteSharedTile(tile, *size, *region, request);
        if (production == Production::kRequest) ++sent_count;
        return production;
      }
    }
    ++sent_count;
    request.mutable_tile()->set_index(tile.index);
    *request.mutable_tile()->mutable_image() = ToProto(tile.tile);
    return Production::kRequest;
  };

  RetryState retry_state(pool.options(), std::move(stop_token));
  int64_t file_result_count = header_request.header().file().skip();
  const auto consume_response = [&](Response& response) -> absl::Status {
    if constexpr (kMayUseRegion) {
      if (response.has_shared_tiles() && region != nullptr) {
        ABSL_RETURN_IF_ERROR(ReadSharedTile(*region, response));
      }
    }
    const uint64_t index = response.tile().index();
    const auto& file_indices = retry_state.accepted().contents().chosen();
    if (file_result_count < file_indices.size() &&
        std::cmp_equal(file_indices[static_cast<int>(file_result_count)], index)) {
      ++file_result_count;
    } else if (sent_count > 0 && pending_tiles.front().index == index) {
      pending_tiles.pop_front();
      --sent_count;
    } else {
      return absl::DataLossError(
          absl::StrCat("the server returned tiles out of order: unexpected tile index ", index));
    }
    return sink(retry_state.accepted(), ExtractResult(*response.mutable_tile()));
  };

  const auto attempt = [&](ConnectionPool::Stub& stub, SharedRegion* attempt_region = nullptr) {
    region = attempt_region;
    sent_count = 0;
    if (header_request.header().has_file())
      header_request.mutable_header()->mutable_file()->set_skip(file_result_count);
    return StreamingCall(stub, method, pool, retry_state, region)
        .RunToCompletion(header_request, produce_request, consume_response);
  };
  bool needs_region = false;
  if constexpr (kMayUseRegion) {
    needs_region = !header_request.header().has_file() &&
                   header_request.header().output_encoding() == v1::ENCODING_RGB;
  }
  ABSL_RETURN_IF_ERROR(needs_region ? pool.RunWithRegion(retry_state, /*gpu=*/nullptr, attempt)
                                    : pool.RunWithRetry(retry_state, attempt));
  if (!source_exhausted || !pending_tiles.empty() ||
      file_result_count < retry_state.accepted().contents().chosen_size())
    return absl::DataLossError("the server ended the stream before returning all tiles");
  return retry_state.accepted();
}

template <typename Header>
Header AttachFile(Header header, const ServerFile& file) {
  *header.mutable_file() = ToProto(file);
  return header;
}

// Adapts a sink that takes only a result to the signature that StreamTiles calls.
template <typename Sink>
auto AdaptResultSink(Sink sink) {
  return [sink](const v1::Accepted& /*accepted*/, auto result) { return sink(std::move(result)); };
}

// EmbedHeader has no fields for these options.
absl::Status ValidateEmbedOptions(const EmbedOptions& options) {
  if (options.views.empty()) return MakeInvalidArgumentError("views must not be empty");
  const TileOptions defaults;
  if (options.tiles.view != defaults.view)
    return MakeInvalidArgumentError("tiles.view does not apply to an embedding; set views instead");
  if (options.tiles.output_size != defaults.output_size ||
      options.tiles.output_encoding != defaults.output_encoding) {
    return MakeInvalidArgumentError(
        "tiles.output_size and tiles.output_encoding do not apply to an embedding");
  }
  return absl::OkStatus();
}

constexpr auto kEmptySource = []() -> std::optional<IndexedTile> { return std::nullopt; };

}  // namespace

absl::StatusOr<v1::Accepted> Client::StylizeTiles(
    TileSource source, absl::FunctionRef<absl::Status(StylizedTile)> sink,
    TileOptions options) const {
  return StreamTiles(*pool_, kStylizeTileMethod, ToProto(std::move(options)), source,
                     AdaptResultSink(sink));
}

absl::StatusOr<v1::Accepted> Client::StylizeTiles(std::span<Tile> tiles,
                                                  TileOptions options) const {
  EnsureSeed(options.randomness);
  int64_t byte_count = 0;
  for (const Tile& tile : tiles) byte_count += std::ssize(tile.bytes);
  const auto store_result = [&](const v1::Accepted& /*accepted*/, StylizedTile result) {
    if (!result.tile.ok())
      return AnnotateStatus(absl::StrCat("tile ", result.index), result.tile.status());
    tiles[result.index] = *std::move(result.tile);
    return absl::OkStatus();
  };
  return pool_->RunPartitioned(
      std::ssize(tiles), byte_count, /*gpu=*/nullptr,
      [&](uint64_t begin_index, uint64_t end_index, std::stop_token stop_token) {
        uint64_t next_index = begin_index;
        const auto source = [&]() -> std::optional<IndexedTile> {
          if (next_index == end_index) return std::nullopt;
          const uint64_t index = next_index++;
          return IndexedTile{index, tiles[index]};
        };
        return StreamTiles(*pool_, kStylizeTileMethod, ToProto(options), source, store_result,
                           std::move(stop_token));
      });
}

absl::StatusOr<v1::Accepted> Client::StylizeSlide(const ServerFile& slide, TileOptions options,
                                                  FileSink<StylizedTile> sink) const {
  return StreamTiles(*pool_, kStylizeTileMethod, AttachFile(ToProto(std::move(options)), slide),
                     kEmptySource, sink);
}

absl::StatusOr<v1::Accepted> Client::EmbedTiles(TileSource source,
                                                absl::FunctionRef<absl::Status(EmbeddedTile)> sink,
                                                EmbedOptions options) const {
  ABSL_RETURN_IF_ERROR(ValidateEmbedOptions(options));
  return StreamTiles(*pool_, kEmbedSlideMethod, ToProto(std::move(options)), source,
                     AdaptResultSink(sink));
}

absl::StatusOr<v1::Accepted> Client::EmbedSlide(const ServerFile& slide, EmbedOptions options,
                                                FileSink<EmbeddedTile> sink) const {
  ABSL_RETURN_IF_ERROR(ValidateEmbedOptions(options));
  return StreamTiles(*pool_, kEmbedSlideMethod, AttachFile(ToProto(std::move(options)), slide),
                     kEmptySource, sink);
}

}  // namespace slideaug
