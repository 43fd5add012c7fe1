#pragma once

#include "core/api/session.h"
#include "proto/convert.h"
#include "slideaug/v1/augmentation.pb.h"

// Converts each streaming method's messages to and from the types of Session. StreamReactor does
// everything that the methods have in common.

namespace slideaug {

struct BagProtocol {
  using Request = v1::AugmentBagRequest;
  using Response = v1::AugmentBagResponse;
  static constexpr ModelKind kKind = ModelKind::kDenoiser;

  static absl::StatusOr<SessionOptions> ParseHeader(v1::BagHeader header);
  // May move data out of `request`.
  static absl::StatusOr<Chunk> ParseChunk(Request& request, const Session& session);
  // May move data out of `result`. An error ends the stream.
  static absl::Status FillResponse(ChunkResult& result, Response& response);
};

// A tile's error goes in its response, and the stream continues.
struct TileProtocol {
  using Request = v1::StylizeTileRequest;
  using Response = v1::StylizeTileResponse;
  static constexpr ModelKind kKind = ModelKind::kStyle;

  static absl::StatusOr<SessionOptions> ParseHeader(v1::TileHeader header);
  static absl::StatusOr<Chunk> ParseChunk(Request& request, const Session& session);
  static absl::Status FillResponse(ChunkResult& result, Response& response);
};

struct EmbedProtocol {
  using Request = v1::EmbedSlideRequest;
  using Response = v1::EmbedSlideResponse;
  static constexpr ModelKind kKind = ModelKind::kEncoder;

  static absl::StatusOr<SessionOptions> ParseHeader(v1::EmbedHeader header);
  static absl::StatusOr<Chunk> ParseChunk(Request& request, const Session& session);
  static absl::Status FillResponse(ChunkResult& result, Response& response);
};

}  // namespace slideaug
