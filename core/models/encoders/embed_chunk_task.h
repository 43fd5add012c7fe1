#pragma once

#include <memory>

#include "core/models/encoders/embed_task.h"

namespace slideaug {

// Creates the task for a chunk in host or device memory.
absl::StatusOr<std::unique_ptr<Task>> CreateEmbedChunkTask(
    std::shared_ptr<const EmbedSettings> settings, PixelChunk chunk);

}  // namespace slideaug
