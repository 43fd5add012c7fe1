#pragma once

#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/api/session.h"
#include "core/base/memory_budget.h"
#include "core/base/whitening.h"

// The interface between the engine and a model. Each chunk of a request becomes a Task:
//
//   submitting thread   TaskFactory::CreateTask   validates the chunk and computes its size
//   host thread         Task::Preprocess          decodes, applies views, resizes
//   device thread       Model::RunBatch           runs tasks of several sessions together
//   host thread         Task::Postprocess         encodes the result
//
// The engine converts an exception from any stage to the status of the affected tasks.
//
// For a chunk in device memory, only RunBatch accesses the buffers, and it does not wait for the
// device. The engine calls Postprocess once the device has finished, which in a caller's process
// may be after the call has returned.

namespace slideaug {

class DeviceExecutor;
class Model;

// The state of one chunk. The engine gives it to one thread at a time.
class Task {
 public:
  virtual ~Task() = default;

  // Returning false saves a thread switch.
  virtual bool NeedsPreprocessing() const { return true; }
  virtual absl::Status Preprocess() { return absl::OkStatus(); }

  // Whether one RunBatch call can take both. `other` is a preprocessed task of the same model.
  virtual bool CanBatchWith(const Task& /*other*/) const { return true; }

  // Completes `result`.
  virtual absl::Status Postprocess() { return absl::OkStatus(); }

  double batch_fraction = 1;  // The fraction of a full batch that the task occupies.
  int64_t byte_count = 0;     // The most memory that it holds while it waits in a queue.
  ChunkResult result;         // Once `result.status` is an error, the later stages are skipped.
};

// The validated options and the state of one request. Its tasks may outlive it.
class TaskFactory {
 public:
  virtual ~TaskFactory() = default;

  // Does not decode or copy the chunk. An error ends the session.
  virtual absl::StatusOr<std::unique_ptr<Task>> CreateTask(Chunk chunk) = 0;

  // Fails if the request announced more input than it has received, or if the input as a whole does
  // not suit the model.
  virtual absl::Status CheckInputComplete() const { return absl::OkStatus(); }

  // Sets the fields of `info` that only the model knows.
  virtual void FillSessionInfo(SessionInfo& /*info*/) const {}
};

// Valid only during Model::CreateTaskFactory.
struct RequestContext {
  uint64_t random_key = 0;  // Derived from the request's seed, key and epoch.
  MemoryBudget& budget;     // For data that the request carries in its options.
  // Finds another model on the same device.
  absl::FunctionRef<absl::StatusOr<const Model*>(const std::string& name, ModelKind)> find_model;
};

// A model loaded on one device. Thread-safe. It outlives its task factories and tasks.
class Model {
 public:
  virtual ~Model() = default;

  virtual const ModelInfo& GetInfo() const = 0;

  // Not null if and only if GetInfo().has_whitening. Valid while the model exists.
  virtual const Whitening* GetWhitening() const { return nullptr; }

  // Called once for each GPU executor before serving starts, while nothing else uses the device.
  // Loads kernels, selects algorithms and captures CUDA graphs.
  virtual absl::Status WarmUpExecutor(DeviceExecutor& executor) const = 0;

  // `request` holds the options for GetInfo().kind.
  virtual absl::StatusOr<std::unique_ptr<TaskFactory>> CreateTaskFactory(
      RequestOptions request, const RequestContext& context) const = 0;

  // Runs tasks that can be batched, and waits for the device unless their chunks are in device
  // memory. An error that concerns one task goes in that task's `result.status`.
  virtual void RunBatch(std::span<Task* const> tasks, DeviceExecutor& executor) const = 0;
};

// `tasks` come from a factory that creates tasks of type `T`.
template <typename T>
std::vector<T*> DowncastTasks(std::span<Task* const> tasks) {
  return tasks | std::views::transform([](Task* task) { return static_cast<T*>(task); }) |
         std::ranges::to<std::vector>();
}

// Returns the `T` alternative of `chunk`, or an error if the request takes the other kind.
template <typename T>
absl::StatusOr<T> GetChunkAs(Chunk chunk) {
  if (T* value = std::get_if<T>(&chunk)) return std::move(*value);
  return absl::InvalidArgumentError(std::is_same_v<T, RowChunk>
                                        ? "chunk must hold rows; got a tile"
                                        : "chunk must hold a tile; got rows");
}

}  // namespace slideaug
