#pragma once

#include "absl/status/statusor.h"
#include "core/api/view_parameters.h"
#include "core/transforms/views/step_arguments.h"

// Applies the steps that need no model. This uses no threads, locks or library state, so it works
// in a forked child process.

namespace slideaug {

absl::StatusOr<StainTarget> EstimateStainTarget(const RgbImage& reference);

// Fails if a tile of `size` cannot take the step, or if the step is StepKind::kStyle.
absl::StatusOr<StepArguments> CreateStepArguments(const SelectedStep& step, ImageSize size);

// Applies `steps` in order, and rounds to 8 bits after each. A normalisation stores its outcome in
// SelectedStep::values. The spans have one size, and are equal or do not overlap.
absl::Status ApplyViewSteps(std::span<const SelectedStep> steps, const StainTarget& target,
                            ConstPixelSpan source, PixelSpan destination);

}  // namespace slideaug
