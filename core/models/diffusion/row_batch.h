#pragma once

#include <span>

#include "core/models/diffusion/row_task.h"

namespace slideaug {

// Writes each task's augmented rows to its output buffer, without copying them on the host. The
// tasks can be batched together. A host task with a non-finite input or output row gets an error
// status. For tasks in device memory this only enqueues the work; see RowTask::Postprocess.
void AugmentRows(const DenoiserNetwork& network, std::span<RowTask* const> tasks,
                 DeviceExecutor& executor);

// The way in which AugmentRows runs host tasks on a GPU: it gathers their rows into device memory,
// augments them there, and copies the results back.
void AugmentStagedRows(const DenoiserNetwork& network, std::span<RowTask* const> tasks,
                       DeviceExecutor& executor);

}  // namespace slideaug
