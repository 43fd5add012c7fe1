#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "core/engine/model_registry.h"
#include "core/engine/pipeline.h"

namespace slideaug {

// Each kind of work has its own pipeline, so that a slow tile never delays a bag.
// kViews runs on the host, and kDeviceViews serves tiles that are in GPU memory.
enum class PipelineKind : uint8_t { kBags, kStyles, kViews, kDeviceViews, kEmbeddings };

// One device, with its own copy of every model and the pipelines that run them. Thread-safe.
class DeviceContext {
 public:
  // Returns once the models are loaded and, on a GPU, warmed up. `thread_count` is this device's
  // share of the cores.
  static absl::StatusOr<std::unique_ptr<DeviceContext>> Create(
      const std::string& device_name, int thread_count, const EngineOptions& options,
      const std::shared_ptr<MemoryBudget>& budget);
  ~DeviceContext();

  std::string GetDeviceName() const;
  std::optional<int> GetGpuIndex() const;  // Nullopt for a CPU.
  int64_t GetMemoryBytes() const;
  Buffer AllocateBuffer(size_t byte_count) const;

  const ModelRegistry& registry() const { return registry_; }
  Pipeline& GetPipeline(PipelineKind kind) const { return *pipelines_[std::to_underlying(kind)]; }
  // Over all pipelines.
  BatchScheduler::QueueStats GetQueueStats() const;

  // Returns UNAVAILABLE once the device has failed, which it does before the failing batch has any
  // result. Results from then on cannot be trusted.
  absl::Status CheckDevice() const;

 private:
  struct Device;
  struct SchedulerConfig;

  DeviceContext();
  absl::StatusOr<std::unique_ptr<Pipeline>> StartPipeline(const SchedulerConfig& config,
                                                          const EngineOptions& options,
                                                          std::shared_ptr<MemoryBudget> budget);

  std::unique_ptr<const Device> device_;  // Keeps LibTorch's headers out of this one.
  std::atomic<bool> device_failed_ = false;
  ModelRegistry registry_;
  std::array<std::unique_ptr<Pipeline>, 5> pipelines_;  // Last, so that their threads stop first.
};

}  // namespace slideaug
