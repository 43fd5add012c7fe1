#pragma once

#include <span>
#include <vector>

#include "core/models/views/device_pixels.h"
#include "core/models/views/view_renderer.h"

// The counterparts of ViewRenderer's methods for a batch on an executor's device. `pixels` is a
// contiguous uint8 (N, H, W, 3) tensor of fewer than 2^31 elements, and is not modified.

namespace slideaug {

// Returns ViewRenderer::DeriveTileKey of each tile. Only if the request has no key, it copies the
// tiles to the host and waits for the device.
std::vector<uint64_t> DeriveTileKeys(const ViewRenderer& renderer, const at::Tensor& pixels,
                                     const DeviceExecutor& executor);

// Applies `tile_steps[i]` to tile i without waiting for the device. Each list is a subsequence of
// `view.steps()` without the style step. `readback` stores the outcomes of normalisations in
// SelectedStep::values, which must stay valid until then.
//
// Writes to `output` if that is defined; it has the shape of `pixels` and does not overlap it.
// Otherwise the result is a new tensor, or `pixels` itself if no tile has a step.
absl::StatusOr<at::Tensor> ApplyStepsOnDevice(ViewRenderer& renderer, const View& view,
                                              std::span<const std::vector<SelectedStep>> tile_steps,
                                              const at::Tensor& pixels,
                                              const DeviceExecutor& executor,
                                              DeviceReadback& readback, at::Tensor output = {});

}  // namespace slideaug
