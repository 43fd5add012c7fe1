#pragma once

#include <memory>

#include "core/models/model.h"

// The views that need no model. A chunk in host memory needs only Task::Preprocess, which uses
// neither LibTorch nor other threads.

namespace slideaug {

// Describes a view in replies and metrics, in place of a model. The name is that of the view's only
// step, or "composed", so that the metrics have a bounded number of labels.
const ModelInfo& GetViewInfo(const View& view);

// Runs the device stage of the tasks below on any device, and ignores those of host chunks.
const Model& GetViewModel();

absl::StatusOr<std::unique_ptr<TaskFactory>> CreateViewTaskFactory(TileOptions options,
                                                                   const RequestContext& context);

}  // namespace slideaug
