#include "server/protocols.h"

#include <utility>

#include "proto/convert.h"

namespace slideaug {
namespace {

template <typename Header>
absl::StatusOr<SessionOptions> ToSessionOptions(Header&& header) {
  SessionOptions options;
  if (header.has_file()) options.file = FromProto(header.file());
  ABSL_ASSIGN_OR_RETURN(options.request, FromProto(std::forward<Header>(header)));
  return options;
}

absl::StatusOr<Chunk> ToTileChunk(v1::ContentTile& message) {
  ABSL_ASSIGN_OR_RETURN(Tile tile, FromProto(std::move(*message.mutable_image())));
  return TileChunk{message.index(), std::move(tile)};
}

}  // namespace

absl::StatusOr<SessionOptions> BagProtocol::ParseHeader(v1::BagHeader header) {
  if (header.has_file()) {
    if (header.element_type() != 0 || header.width() != 0 || header.rows() != 0 ||
        header.first_row() != 0) {
      return MakeInvalidArgumentError(
          "element_type, width, rows and first_row must be unset in a header that names a file");
    }
    header.set_element_type(v1::ELEMENT_TYPE_FLOAT32);  // The session replaces it with the file's.
    header.clear_whole();
  }
  return ToSessionOptions(std::move(header));
}

absl::StatusOr<Chunk> BagProtocol::ParseChunk(Request& request, const Session& session) {
  // The server's only host copy of the rows. The result overwrites them in the same buffer.
  const Buffer buffer = session.AllocateBuffer(request.rows().size());
  auto* destination = reinterpret_cast<char*>(buffer.GetBytes().data());
  for (const std::string_view fragment : request.rows().Chunks())
    destination += fragment.copy(destination, fragment.size());
  request.Clear();
  return RowChunk{buffer, buffer};
}

absl::Status BagProtocol::FillResponse(ChunkResult& result, Response& response) {
  ABSL_RETURN_IF_ERROR(result.status);
  response.mutable_chunk()->set_first_row(static_cast<int64_t>(result.first_index));
  // The cord keeps the buffer alive until gRPC has written it to the socket.
  response.mutable_chunk()->set_rows(
      absl::MakeCordFromExternal(result.rows.ToStringView(), [buffer = result.rows] {}));
  return absl::OkStatus();
}

absl::StatusOr<SessionOptions> TileProtocol::ParseHeader(v1::TileHeader header) {
  return ToSessionOptions(std::move(header));
}

absl::StatusOr<Chunk> TileProtocol::ParseChunk(Request& request, const Session& /*session*/) {
  return ToTileChunk(*request.mutable_tile());
}

absl::Status TileProtocol::FillResponse(ChunkResult& result, Response& response) {
  v1::StylizedTile& tile = *response.mutable_tile();
  tile.set_index(result.first_index);
  tile.set_style_index(result.style_index);
  if (result.status.ok()) {
    *tile.mutable_image() = ToProto(std::move(result.tile));
    tile.mutable_parameters()->Add(result.parameters.begin(), result.parameters.end());
  } else {
    *tile.mutable_error() = ToTileError(result.status);
  }
  return absl::OkStatus();
}

absl::StatusOr<SessionOptions> EmbedProtocol::ParseHeader(v1::EmbedHeader header) {
  return ToSessionOptions(std::move(header));
}

absl::StatusOr<Chunk> EmbedProtocol::ParseChunk(Request& request, const Session& /*session*/) {
  return ToTileChunk(*request.mutable_tile());
}

absl::Status EmbedProtocol::FillResponse(ChunkResult& result, Response& response) {
  v1::EmbeddedTile& tile = *response.mutable_tile();
  tile.set_index(result.first_index);
  if (result.status.ok()) {
    tile.set_features(result.rows.ToStringView());
    tile.mutable_parameters()->Add(result.parameters.begin(), result.parameters.end());
  } else {
    *tile.mutable_error() = ToTileError(result.status);
  }
  return absl::OkStatus();
}

}  // namespace slideaug
