#include "core/engine/device_context.h"

#include <algorithm>
#include <future>

#include "absl/log/log.h"
#include "core/base/status.h"
#include "core/engine/prepared_request.h"
#include "core/runtime/buffers.h"
#include "core/runtime/device.h"
#include "core/runtime/device_executor.h"
#include "core/runtime/executor_group.h"

namespace slideaug {
namespace {

// A GPU runs a small batch almost as slowly as a full one, so a short wait pays. A CPU gains more
// from starting at once on an idle core.
constexpr absl::Duration kDefaultGpuBatchWindow = absl::Microseconds(200);

}  // namespace

struct DeviceContext::Device {
  c10::Device device;
  std::shared_ptr<ExecutorGroup> executor_group = std::make_shared<ExecutorGroup>();
};

struct DeviceContext::SchedulerConfig {
  ModelKind kind;
  int host_thread_count;
  int executor_count;  // 0 for a pipeline without a device stage.
  int threads_per_executor = 1;
  bool runs_models = true;  // False for views.
};

DeviceContext::DeviceContext() = default;
DeviceContext::~DeviceContext() = default;

absl::StatusOr<std::unique_ptr<DeviceContext>> DeviceContext::Create(
    const std::string& device_name, int thread_count, const EngineOptions& options,
    const std::shared_ptr<MemoryBudget>& budget) {
  ABSL_ASSIGN_OR_RETURN(const c10::Device device, ResolveDevice(device_name));
  std::unique_ptr<DeviceContext> context(new DeviceContext);
  context->device_ = std::make_unique<Device>(device);
  // On another thread, because an executor changes the settings of the thread that creates it.
  auto registry = std::async(std::launch::async, [&] {
    DeviceExecutor executor(device, thread_count);
    return ModelRegistry::Load(options, executor);
  });
  ABSL_ASSIGN_OR_RETURN(context->registry_, registry.get());

  // On a CPU, a batch of rows or of encoder inputs fits in one core's cache, so each core runs its
  // own, whereas all cores share one tile to stylise. On a GPU, several streams overlap copies with
  // kernels. One batch of tiles saturates a GPU, so a third stream would only cache more memory.
  const auto configure = [&](ModelKind kind, int cpu_executor_count) -> SchedulerConfig {
    if (context->registry_.ListModels(kind).empty()) return {kind, 0, 0};
    if (device.is_cuda()) {
      return {kind, thread_count,
              kind == ModelKind::kDenoiser ? std::clamp(thread_count / 4, 2, 4) : 2};
    }
    return {kind, thread_count, cpu_executor_count, thread_count / cpu_executor_count};
  };
  const int gpu_count = device.is_cuda() ? 1 : 0;
  // In the order of PipelineKind.
  const std::array configs = {configure(ModelKind::kDenoiser, thread_count),
                              configure(ModelKind::kStyle, 1),
                              SchedulerConfig{ModelKind::kStyle, thread_count, 0, 1, false},
                              SchedulerConfig{ModelKind::kStyle, gpu_count, gpu_count, 1, false},
                              configure(ModelKind::kEncoder, thread_count)};
  for (auto [pipeline, config] : std::views::zip(context->pipelines_, configs)) {
    ABSL_ASSIGN_OR_RETURN(pipeline, context->StartPipeline(config, options, budget));
  }
  // Loading and warm-up leave blocks in the cache of every stream.
  ReleaseCachedDeviceMemory(device);
  return context;
}

absl::StatusOr<std::unique_ptr<Pipeline>> DeviceContext::StartPipeline(
    const SchedulerConfig& config, const EngineOptions& options,
    std::shared_ptr<MemoryBudget> budget) {
  const c10::Device device = device_->device;
  const bool on_gpu = device.is_cuda() && config.executor_count > 0;
  absl::Mutex start_mutex;  // Executors warm up one at a time, as graph capture requires.
  absl::Status start_status;
  const auto create_runner = [&]() -> Pipeline::BatchRunner {
    const absl::MutexLock lock(start_mutex);
    std::unique_ptr<DeviceExecutor> executor;
    start_status.Update(
        ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&]() -> absl::Status {
          executor = std::make_unique<DeviceExecutor>(device, config.threads_per_executor,
                                                      device_->executor_group);
          for (const Model* model : registry_.ListModels(config.kind)) {
            if (on_gpu && config.runs_models && options.warm_up) {
              ABSL_RETURN_IF_ERROR(model->WarmUpExecutor(*executor));
            }
          }
          return absl::OkStatus();
        }));
    return
        [this, executor = std::move(executor)](const Model& model, std::span<Task* const> tasks) {
          RunDeviceStage(model, tasks, *executor);
          // RunBatch does not wait for chunks in device memory. Within RunWithOomRetry, a failed
          // wait also sets the executor's device_status.
          absl::Status status = ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
            executor->RunWithOomRetry(executor.get(), 1, 1,
                                      [&](int64_t, int64_t) { executor->SynchronizeStream(); });
            return absl::OkStatus();
          });
          if (!executor->device_status().ok() && !device_failed_.exchange(true))
            LOG(ERROR) << GetDeviceName() << ": " << executor->device_status().message();
          return status;
        };
  };
  const int cpu_worker_count =
      config.executor_count > 0 ? config.executor_count : config.host_thread_count;
  auto pipeline = std::make_unique<Pipeline>(Pipeline::Options{
      .host_thread_count = config.host_thread_count,
      .device_thread_count = config.executor_count,
      .batch_window =
          options.batch_window.value_or(on_gpu ? kDefaultGpuBatchWindow : absl::ZeroDuration()),
      .postprocess_on_device_thread = device.is_cpu() && config.kind == ModelKind::kDenoiser,
      .max_queue_count = options.max_session_count,
      .max_queue_bytes = (on_gpu ? 64 : 4 + 2 * int64_t{cpu_worker_count}) << 20,
      .budget = std::move(budget),
      .on_host_thread_start = [] { SetCurrentThreadParallelism(1); },
      .create_runner = create_runner,
      .on_batch =
          [kind = config.kind, on_batch = options.on_batch](const BatchStats& stats) {
            if (on_batch) on_batch(kind, stats);
          },
  });
  ABSL_RETURN_IF_ERROR(start_status);
  return pipeline;
}

std::string DeviceContext::GetDeviceName() const { return device_->device.str(); }

std::optional<int> DeviceContext::GetGpuIndex() const {
  if (device_->device.is_cpu()) return std::nullopt;
  return device_->device.index();
}

absl::Status DeviceContext::CheckDevice() const {
  if (!device_failed_) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("device ", GetDeviceName(), " has failed"));
}

int64_t DeviceContext::GetMemoryBytes() const { return GetDeviceMemoryBytes(device_->device); }

Buffer DeviceContext::AllocateBuffer(size_t byte_count) const {
  // A larger chunk will be rejected, and must not grow the pool of pinned memory.
  if (byte_count > kMaxChunkBytes) return Buffer::Allocate(byte_count);
  return AllocateHostBuffer(byte_count, device_->device);
}

BatchScheduler::QueueStats DeviceContext::GetQueueStats() const {
  BatchScheduler::QueueStats stats;
  for (const std::unique_ptr<Pipeline>& pipeline : pipelines_)
    stats.Merge(pipeline->GetQueueStats());
  return stats;
}

}  // namespace slideaug
