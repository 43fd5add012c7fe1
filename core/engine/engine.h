#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/api/session.h"
#include "core/engine/data_root.h"
#include "core/engine/device_context.h"

namespace slideaug {

// The loaded models and the threads that run them. It depends on no transport and changes no
// process-wide setting. Thread-safe. Must outlive its sessions.
class Engine {
 public:
  // Returns once the models are loaded and, on a GPU, warmed up.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const EngineOptions& options);

  // Validates the request, and assigns it to the GPU `options.device_index`, or else to the device
  // that has the fewest sessions of its kind.
  //
  // A pipeline thread calls `on_result` when one of the session's Poll methods may have something
  // to return. It holds no lock of the engine, and the call may come after the session has been
  // destroyed. `on_result` must not block.
  absl::StatusOr<std::unique_ptr<Session>> OpenSession(SessionOptions options,
                                                       std::function<void()> on_result);

  absl::StatusOr<const Model*> FindWhiteningModel(const std::string& name) const {
    return registry().FindWhiteningModel(name);
  }

  // The first device's; every device has the same models.
  const ModelRegistry& registry() const { return devices_[0]->registry(); }
  const MemoryBudget& budget() const { return *budget_; }
  std::span<const std::unique_ptr<DeviceContext>> devices() const { return devices_; }

  // Not OK if a device has failed or a batch has exceeded `batch_execution_timeout`.
  absl::Status CheckHealth() const;

 private:
  absl::StatusOr<std::unique_ptr<Session>> OpenChunkSession(SessionOptions options,
                                                            std::function<void()> on_result);
  absl::StatusOr<const DeviceContext*> FindGpu(int device_index) const;
  const DeviceContext& SelectLeastLoadedDevice(PipelineKind kind);

  absl::Duration batch_execution_timeout_;
  std::shared_ptr<MemoryBudget> budget_;
  std::optional<DataRoot> data_root_;
  std::vector<std::unique_ptr<DeviceContext>> devices_;
  std::atomic<size_t> round_robin_index_ = 0;
  std::unique_ptr<Pipeline> file_pipeline_;  // Null without a data root.
};

}  // namespace slideaug
