#include "core/engine/engine.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/random.h"
#include "core/engine/chunk_session.h"
#include "core/engine/file_session.h"
#include "core/runtime/device.h"

namespace slideaug {

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const EngineOptions& options) {
  const auto create = [&]() -> absl::StatusOr<std::unique_ptr<Engine>> {
    auto engine = std::make_unique<Engine>();
    engine->batch_execution_timeout_ = options.batch_execution_timeout;
    engine->budget_ = std::make_shared<MemoryBudget>(options.buffer_bytes);
    const int thread_count = ResolveThreadCount(options.thread_count);
    if (!options.data_root.empty()) {
      ABSL_ASSIGN_OR_RETURN(engine->data_root_, DataRoot::Open(options.data_root));
      // More threads than cores: they mostly wait for the disk, and tissue detection on one slide
      // must not delay all reads.
      engine->file_pipeline_ =
          std::make_unique<Pipeline>(Pipeline::Options{.host_thread_count = thread_count + 2,
                                                       .max_queue_count = options.max_session_count,
                                                       .budget = engine->budget_});
    }
    const std::vector<std::string> device_names = absl::StrSplit(options.device, ',');
    const int threads_per_device =
        std::max(1, thread_count / static_cast<int>(device_names.size()));
    for (const std::string& name : device_names) {
      ABSL_ASSIGN_OR_RETURN(
          engine->devices_.emplace_back(),
          DeviceContext::Create(name, threads_per_device, options, engine->budget_));
    }
    return engine;
  };
  return ConvertExceptionsToStatus(absl::StatusCode::kInternal, create);
}

absl::StatusOr<std::unique_ptr<Session>> Engine::OpenSession(SessionOptions options,
                                                             std::function<void()> on_result) {
  Randomness& randomness = GetRandomness(options.request);
  if (!randomness.seed) randomness.seed = GenerateSeed();
  if (!options.file) return OpenChunkSession(std::move(options), std::move(on_result));
  if (options.device_index)
    return MakeInvalidArgumentError("a request that names a file must not name GPU memory");

  if (!data_root_) {
    return absl::FailedPreconditionError(
        "the request names a file, but the server was started without --data-root");
  }
  using enum FileChunkReader::FileKind;
  ABSL_ASSIGN_OR_RETURN(auto queue,
                        file_pipeline_->OpenQueue(/*model=*/nullptr, options.caller_id, on_result));
  ABSL_ASSIGN_OR_RETURN(
      auto reader,
      FileChunkReader::Start(std::holds_alternative<BagRequest>(options.request) ? kBag : kSlide,
                             *options.file, randomness, *data_root_, std::move(queue)));
  return std::make_unique<FileSession>(
      std::move(options.request), options.file->skip, std::move(reader),
      [this, caller_id = options.caller_id,
       on_result = std::move(on_result)](RequestOptions request) {
        return OpenChunkSession({.request = std::move(request), .caller_id = caller_id}, on_result);
      });
}

absl::StatusOr<std::unique_ptr<Session>> Engine::OpenChunkSession(SessionOptions options,
                                                                  std::function<void()> on_result) {
  ABSL_ASSIGN_OR_RETURN(const DeviceContext* device,
                        options.device_index ? FindGpu(*options.device_index)
                                             : &SelectLeastLoadedDevice(GetPipelineKind(options)));
  return ChunkSession::Open(std::move(options), *device, *budget_, std::move(on_result));
}

absl::StatusOr<const DeviceContext*> Engine::FindGpu(int device_index) const {
  std::vector<std::string> device_names;
  for (const std::unique_ptr<DeviceContext>& device : devices_) {
    if (device->GetGpuIndex() == device_index) return device.get();
    device_names.push_back(device->GetDeviceName());
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the input must be on one of the server's devices (",
                   absl::StrJoin(device_names, ", "), "); got cuda:", device_index));
}

const DeviceContext& Engine::SelectLeastLoadedDevice(PipelineKind kind) {
  // Concurrent requests see the same counts, so ties are broken round-robin.
  const size_t first_index = round_robin_index_++;
  const auto get_device = [&](size_t offset) {
    return devices_[(first_index + offset) % devices_.size()].get();
  };
  return *std::ranges::min(
      std::views::iota(0UZ, devices_.size()) | std::views::transform(get_device), {},
      [kind](const DeviceContext* device) { return device->GetPipeline(kind).open_queue_count(); });
}

absl::Status Engine::CheckHealth() const {
  for (const std::unique_ptr<DeviceContext>& device : devices_) {
    ABSL_RETURN_IF_ERROR(device->CheckDevice());
    if (device->GetQueueStats().oldest_batch_duration > batch_execution_timeout_) {
      return absl::UnavailableError(absl::StrCat("a batch on device ", device->GetDeviceName(),
                                                 " has hung for more than ",
                                                 absl::FormatDuration(batch_execution_timeout_)));
    }
  }
  return absl::OkStatus();
}

}  // namespace slideaug
