#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/models/style/style_settings.h"
#include "core/models/views/device_pixels.h"

namespace slideaug {

// Creates the task for a chunk in host or device memory. `view` has a style step.
absl::StatusOr<std::unique_ptr<Task>> CreateStyleChunkTask(
    std::shared_ptr<const StyleSettings> settings, const View& view, PixelChunk chunk);

// The counterpart of StyleTask for uint8 (N, H, W, 3) `pixels` on the device, which it does not
// modify. Tile i has the index `first_index` + i, and selected `tile_steps[i]`.
absl::StatusOr<at::Tensor> ApplyStyleViewOnDevice(const StyleSettings& settings, const View& view,
                                                  std::span<const StyleSteps> tile_steps,
                                                  uint64_t first_index, const at::Tensor& pixels,
                                                  DeviceExecutor& executor,
                                                  DeviceReadback& readback);

}  // namespace slideaug
