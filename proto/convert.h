#pragma once

#include "core/api/requests.h"
#include "core/base/array.h"
#include "core/base/rgb_image.h"
#include "core/base/status.h"
#include "slideaug/v1/bag.pb.h"
#include "slideaug/v1/embed.pb.h"
#include "slideaug/v1/tile.pb.h"

// Conversions between the core types and the protocol messages, shared by client and server. They
// do not depend on gRPC.

namespace slideaug {

struct ModelInfo;
struct SessionInfo;

// Omits `training_bags`, which only ListModels returns.
v1::ModelInfo ToProto(const ModelInfo& model);
v1::Accepted ToProto(const SessionInfo& info);

// These also convert the retry delay. FromTileError never returns OK.
v1::TileError ToTileError(const absl::Status& status);
absl::Status FromTileError(const v1::TileError& error);

v1::Image ToProto(Tile tile);
absl::StatusOr<Tile> FromProto(v1::Image image);

v1::BagHeader ToProto(const BagRequest& request);
absl::StatusOr<BagRequest> FromProto(const v1::BagHeader& header);

v1::TileHeader ToProto(TileOptions options);
absl::StatusOr<TileOptions> FromProto(v1::TileHeader header);

v1::EmbedHeader ToProto(EmbedOptions options);
absl::StatusOr<EmbedOptions> FromProto(v1::EmbedHeader header);

v1::ServerFile ToProto(const ServerFile& file);
ServerFile FromProto(const v1::ServerFile& proto);

v1::ElementType ToProto(DType dtype);
absl::StatusOr<DType> FromProto(v1::ElementType element_type);

Randomness FromProto(const v1::Randomness& proto);

}  // namespace slideaug
