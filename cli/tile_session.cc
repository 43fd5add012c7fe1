#include "cli/tile_session.h"

#include <semaphore>

#include "core/base/status.h"
#include "core/engine/engine.h"

namespace slideaug {
namespace {

EmbeddedTile ToEmbeddedTile(ChunkResult result) {
  EmbeddedTile tile;
  tile.index = result.first_index;
  tile.parameters = std::move(result.parameters);
  if (result.status.ok()) {
    tile.features = ToFloats(DType::kFloat32, result.rows.ToStringView());
  } else {
    tile.features = result.status;
  }
  return tile;
}

}  // namespace

absl::Status EmbedTilesInProcess(Engine& engine, TileSource source,
                                 absl::FunctionRef<absl::Status(EmbeddedTile)> sink,
                                 EmbedOptions options) {
  // Shared, because the engine may call back after the session is destroyed.
  const auto notifications = std::make_shared<std::counting_semaphore<>>(0);
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Session> session,
                        engine.OpenSession({.request = std::move(options)},
                                           [notifications] { notifications->release(); }));
  for (bool is_input_open = true; is_input_open || session->HasPendingResults();) {
    ABSL_ASSIGN_OR_RETURN(std::optional<ChunkResult> result, session->PollResult());
    if (result) {
      ABSL_RETURN_IF_ERROR(sink(ToEmbeddedTile(*std::move(result))));
    } else if (!is_input_open || !session->HasCapacity()) {
      if (!notifications->try_acquire_for(std::chrono::seconds(1))) {
        ABSL_RETURN_IF_ERROR(engine.CheckHealth());
      }
    } else if (std::optional<IndexedTile> tile = source()) {
      ABSL_RETURN_IF_ERROR(session->SubmitChunk(TileChunk{tile->index, std::move(tile->tile)}));
    } else {
      is_input_open = false;
      ABSL_RETURN_IF_ERROR(session->CloseInput());
    }
  }
  return absl::OkStatus();
}

}  // namespace slideaug
