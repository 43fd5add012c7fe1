#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "core/engine/data_root.h"
#include "core/engine/deferred_tasks.h"
#include "core/engine/inline_call.h"
#include "core/engine/model_registry.h"

namespace slideaug {

// Runs each request on the thread that makes it, with the models, validation and tasks of Engine.
// It has no threads of its own, and restores every thread-local setting. Thread-safe.
//
// A call whose buffers are in device memory only enqueues work on the thread's current stream. An
// error that depends on the data is then returned by a later call, which does no other work, or by
// Synchronize. The randomness of every request has a seed.
class InlineEngine {
 public:
  // Loads the models that `options` names, on one device. The default style model is loaded at its
  // first use. The options for sessions and batching are not used.
  static absl::StatusOr<std::unique_ptr<InlineEngine>> Create(EngineOptions options,
                                                              int thread_count);

  std::optional<int> GetGpuIndex() const { return device_->GetGpuIndex(); }
  const ModelRegistry& registry() const { return registry_; }
  // Sorted by name.
  absl::StatusOr<std::vector<const Model*>> ListModels(int thread_count);

  // `bag` holds all `request.rows` rows.
  absl::StatusOr<SessionInfo> AugmentRows(BagRequest request, const RowChunk& bag,
                                          const InlineCallOptions& options);

  // `batch.output` has exactly the size of the results.
  absl::StatusOr<SessionInfo> StylizePixels(TileOptions request, const PixelChunk& batch,
                                            const InlineCallOptions& options);

  // `request` is for tiles. `get_tile` is thread-safe.
  absl::StatusOr<SessionInfo> ProcessTiles(RequestOptions request, int64_t tile_count,
                                           absl::FunctionRef<Tile(int64_t index)> get_tile,
                                           ResultConsumer consume_result,
                                           const InlineCallOptions& options);

  // Like ProcessTiles, for a slide under the data root. The result points to `contents`.
  absl::StatusOr<SessionInfo> ProcessSlide(RequestOptions request, const ServerFile& file,
                                           FileContents& contents, ResultConsumer consume_result,
                                           const InlineCallOptions& options);

  // Waits for the earlier calls, and returns the errors that no call has returned. Call it before
  // the destructor.
  absl::Status Synchronize() { return deferred_tasks_.CompleteAllTasks(); }

 private:
  absl::StatusOr<ModelRegistry> LoadRegistry(const EngineOptions& options, int thread_count);
  // The registry that has the models of `kind`.
  absl::StatusOr<const ModelRegistry*> GetRegistry(ModelKind kind, int thread_count);
  absl::StatusOr<PreparedRequest> StartCall(RequestOptions request, int thread_count);
  absl::StatusOr<SessionInfo> RunOnHost(RequestOptions request, const ChunkSource& source,
                                        ResultConsumer consume_result,
                                        const InlineCallOptions& options);
  absl::StatusOr<SessionInfo> EnqueueOnDevice(RequestOptions request, Chunk chunk,
                                              int thread_count);

  // The caller owns the memory of a call, so there is nothing to limit.
  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(INT64_MAX / 2);
  std::optional<DataRoot> data_root_;
  ModelRegistry registry_;
  // Set if the default style model is in use, but not in `registry_`.
  std::optional<EngineOptions> default_style_options_;
  absl::Mutex mutex_;
  std::optional<ModelRegistry> default_style_registry_ ABSL_GUARDED_BY(mutex_);
  // These refer to the models, so they are destroyed first.
  std::unique_ptr<BorrowedDevice> device_;
  DeferredTasks deferred_tasks_;
};

}  // namespace slideaug
