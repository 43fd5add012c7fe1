#pragma once

#include "core/api/view_step.h"
#include "core/transforms/stain/hed.h"
#include "core/transforms/stain/normalize.h"
#include "core/transforms/views/filter.h"
#include "core/transforms/views/geometry.h"
#include "core/transforms/views/photometry.h"

namespace slideaug {

// Whether an output pixel of the step is computed from other pixels than its own.
SLIDEAUG_HOST_DEVICE bool IsSpatialStep(StepKind kind) {
  return kind == StepKind::kRotation || kind == StepKind::kElastic || kind == StepKind::kAffine ||
         kind == StepKind::kWarp || kind == StepKind::kBlur || kind == StepKind::kSharpness;
}

// One step of one tile, in the form that the CPU and GPU kernels take. All zeros is a skipped step.
struct StepArguments {
  struct Colour {
    ColourJitter jitter;
    LevelMap contrast_map;
  };

  StepKind kind;
  bool is_selected;
  // `kind` selects the member. On a device, kernels compute `colour.contrast_map`, `macenko` and
  // `reinhard` from the pixels, and clear `is_selected` if a normalisation does not apply.
  union {
    Orientation orientation;
    uint64_t elastic_seed;
    AffineMap affine_map;
    Filter filter;
    Colour colour;
    HsvShift hsv;
    StainJitter stain;
    MacenkoMap macenko;
    ReinhardMap reinhard;
  };
};

}  // namespace slideaug
