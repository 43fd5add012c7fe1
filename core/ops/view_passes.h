#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "core/api/pixel_chunk.h"
#include "core/transforms/views/step_arguments.h"

// Operations on contiguous uint8 (N, H, W, 3) tiles, on their device. None waits for the device.

namespace slideaug {

struct ViewPlan {
  std::span<const StepKind> step_kinds;  // Not empty.
  // The bytes of (N, step_kinds.size()) StepArguments on the device, which the kernels update.
  at::Tensor arguments;
  StainTarget target;
  ElasticGrid elastic_grid;
  ElasticSmoothing elastic_smoothing;
};

// Applies the steps in as few passes as their neighbourhoods and statistics allow. `output` has the
// shape of `pixels` and does not overlap it.
void RunViewPasses(const ViewPlan& plan, const at::Tensor& pixels, const at::Tensor& output);

// Fills `pixels` from `source`, which is on the same device. For a floating-point format, returns
// one uint8 flag for each tile, which is set if a value fails IsValidUnitValue.
at::Tensor ReadFormattedTiles(std::byte* source, PixelFormat format, const at::Tensor& pixels);

void WriteFormattedTiles(const at::Tensor& pixels, PixelFormat format, std::byte* destination);

// The counterpart of ResizeImage, from which it differs by at most 1 level. Returns `pixels` itself
// if it already has `size`.
at::Tensor ResizeTiles(const at::Tensor& pixels, ImageSize size);

}  // namespace slideaug
