#pragma once

#include "client/cpp/client.h"

namespace slideaug {

class Engine;

// Like Client::EmbedTiles, for an engine in this process. Each tile is moved into the engine,
// whereas a gRPC stream would copy it three times on one thread, more slowly than a GPU encodes it.
absl::Status EmbedTilesInProcess(Engine& engine, TileSource source,
                                 absl::FunctionRef<absl::Status(EmbeddedTile)> sink,
                                 EmbedOptions options);

}  // namespace slideaug
