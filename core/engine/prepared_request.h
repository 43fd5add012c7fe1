#pragma once

#include <memory>

#include "core/models/model.h"

namespace slideaug {

// A validated request: what a session and an inline call need to turn chunks into tasks.
struct PreparedRequest {
  const Model* model = nullptr;  // Null for a view that needs no model.
  SessionInfo info;
  std::unique_ptr<TaskFactory> task_factory;
};

// The randomness of `request` has a seed. `budget` is for the data in its options.
absl::StatusOr<PreparedRequest> PrepareRequest(RequestOptions request, MemoryBudget& budget,
                                               decltype(RequestContext::find_model) find_model);

Randomness& GetRandomness(RequestOptions& request);

// Runs Task::Preprocess or Task::Postprocess, unless the task has failed, and records its status.
void RunHostStage(Task& task, absl::Status (Task::*stage)());

// Runs Model::RunBatch, and records an exception in the status of every task.
void RunDeviceStage(const Model& model, std::span<Task* const> tasks, DeviceExecutor& executor);

// Fails unless the buffers of `chunk` are on the GPU `device_index`, or without one, on the host.
absl::Status ValidateChunkLocation(const Chunk& chunk, std::optional<int> device_index);

}  // namespace slideaug
