#include "core/engine/inline_engine.h"

#include <algorithm>
#include <future>

#include "core/base/arithmetic.h"
#include "core/base/status.h"
#include "core/engine/sampled_file.h"
#include "core/models/views/view_task.h"

namespace slideaug {
namespace {

constexpr int64_t kMinChunkRowCount = 16;
// Fits in one batch on a CPU, and is a multiple of the fused kernels' block size.
constexpr int64_t kMaxCpuChunkRowCount = 240;
constexpr int64_t kGpuChunkTileCount = 64;

// Gives every thread the same number of equal chunks.
int64_t BalanceChunkRowCount(int64_t row_count, int64_t max_chunk_row_count, int thread_count) {
  const int64_t chunk_count =
      DivideRoundingUp(row_count, max_chunk_row_count * thread_count) * thread_count;
  return std::min(max_chunk_row_count,
                  std::max(kMinChunkRowCount, DivideRoundingUp(row_count, chunk_count)));
}

// Returns items [first_index, first_index + count) of the `total_count` items in `buffer`.
Buffer SliceItems(const Buffer& buffer, int64_t total_count, int64_t first_index, int64_t count) {
  const int64_t item_bytes = buffer.byte_count() / total_count;
  return buffer.Slice(first_index * item_bytes, count * item_bytes);
}

void DiscardResult(ChunkResult& /*result*/) {}

// Tissue detection can take a minute, so it runs on a thread that the caller can stop.
absl::StatusOr<SampledFile> OpenSlideCancellably(const Path& path, const ServerFile& file,
                                                 const Randomness& randomness,
                                                 const InlineCallOptions& options) {
  std::stop_source stop_source;
  auto slide = std::async(std::launch::async, [&] {
    return OpenSlideFile(path, file, randomness, stop_source.get_token());
  });
  while (slide.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    absl::Status status = options.check_cancellation();
    if (status.ok()) continue;
    stop_source.request_stop();
    return status;
  }
  return slide.get();
}

}  // namespace

absl::StatusOr<std::unique_ptr<InlineEngine>> InlineEngine::Create(EngineOptions options,
                                                                   int thread_count) {
  auto engine = std::make_unique<InlineEngine>();
  ABSL_ASSIGN_OR_RETURN(engine->device_, BorrowedDevice::Create(options.device));
  if (!options.data_root.empty()) {
    ABSL_ASSIGN_OR_RETURN(engine->data_root_, DataRoot::Open(options.data_root));
  }
  options.thread_count = thread_count;
  // Styles that the caller names are validated now.
  const Path deferred_model_path =
      options.styles_path.empty() ? std::exchange(options.default_style_model_path, {}) : Path();
  if (!options.model_paths.empty() || !options.encoders.empty() || !options.styles_path.empty()) {
    ABSL_ASSIGN_OR_RETURN(engine->registry_, engine->LoadRegistry(options, thread_count));
  }
  if (!deferred_model_path.empty() && engine->registry_.ListModels(ModelKind::kStyle).empty()) {
    engine->default_style_options_ = {.model_paths = {deferred_model_path},
                                      .default_styles_path = options.default_styles_path,
                                      .precision = options.precision};
  }
  return engine;
}

absl::StatusOr<ModelRegistry> InlineEngine::LoadRegistry(const EngineOptions& options,
                                                         int thread_count) {
  absl::StatusOr<ModelRegistry> registry;
  device_->RunWithExecutor(
      thread_count, BorrowedDevice::StreamChoice::kCurrent,
      [&](DeviceExecutor& executor) { registry = ModelRegistry::Load(options, executor); });
  return registry;
}

absl::StatusOr<const ModelRegistry*> InlineEngine::GetRegistry(ModelKind kind, int thread_count) {
  if (kind != ModelKind::kStyle || !default_style_options_) return &registry_;
  const absl::MutexLock lock(mutex_);
  if (!default_style_registry_) {
    ABSL_ASSIGN_OR_RETURN(default_style_registry_,
                          LoadRegistry(*default_style_options_, thread_count));
  }
  return &*default_style_registry_;
}

absl::StatusOr<std::vector<const Model*>> InlineEngine::ListModels(int thread_count) {
  std::vector<const Model*> models;
  for (const ModelKind kind : {ModelKind::kDenoiser, ModelKind::kStyle, ModelKind::kEncoder}) {
    ABSL_ASSIGN_OR_RETURN(const ModelRegistry* registry, GetRegistry(kind, thread_count));
    models.append_range(registry->ListModels(kind));
  }
  std::ranges::sort(models, {}, [](const Model* model) { return model->GetInfo().name; });
  return models;
}

absl::StatusOr<PreparedRequest> InlineEngine::StartCall(RequestOptions request, int thread_count) {
  ABSL_RETURN_IF_ERROR(deferred_tasks_.CompleteFinishedTasks());
  const auto find_model = [&](const std::string& name,
                              ModelKind kind) -> absl::StatusOr<const Model*> {
    ABSL_ASSIGN_OR_RETURN(const ModelRegistry* registry, GetRegistry(kind, thread_count));
    return registry->FindModel(name, kind);
  };
  return PrepareRequest(std::move(request), *budget_, find_model);
}

absl::StatusOr<SessionInfo> InlineEngine::RunOnHost(RequestOptions request,
                                                    const ChunkSource& source,
                                                    ResultConsumer consume_result,
                                                    const InlineCallOptions& options) {
  ABSL_ASSIGN_OR_RETURN(PreparedRequest prepared,
                        StartCall(std::move(request), options.thread_count));
  ABSL_RETURN_IF_ERROR(RunInlineCall(prepared, source, consume_result, *device_, options));
  return std::move(prepared.info);
}

absl::StatusOr<SessionInfo> InlineEngine::EnqueueOnDevice(RequestOptions request, Chunk chunk,
                                                          int thread_count) {
  // A CPU takes the same path for buffers that are marked as its device memory.
  ABSL_RETURN_IF_ERROR(ValidateChunkLocation(chunk, GetGpuIndex().value_or(0)));
  DeferredTasks::Entry entry{.randomness = GetRandomness(request)};
  ABSL_ASSIGN_OR_RETURN(PreparedRequest prepared, StartCall(std::move(request), thread_count));
  entry.kind = prepared.info.model->kind;
  ABSL_ASSIGN_OR_RETURN(entry.task, prepared.task_factory->CreateTask(std::move(chunk)));
  ABSL_RETURN_IF_ERROR(prepared.task_factory->CheckInputComplete());
  Task& task = *entry.task;
  if (task.NeedsPreprocessing()) RunHostStage(task, &Task::Preprocess);
  ABSL_RETURN_IF_ERROR(task.result.status);

  const Model& model = prepared.model != nullptr ? *prepared.model : GetViewModel();
  device_->RunWithExecutor(
      thread_count, BorrowedDevice::StreamChoice::kCurrent,
      [&](DeviceExecutor& executor) { RunDeviceStage(model, std::array{&task}, executor); });
  entry.event = device_->RecordEvent();
  if (!task.result.status.ok()) {
    entry.event->Wait();  // The enqueued work may still write to the task's pinned memory.
    return task.result.status;
  }
  deferred_tasks_.Add(std::move(entry));
  return std::move(prepared.info);
}

absl::StatusOr<SessionInfo> InlineEngine::AugmentRows(BagRequest request, const RowChunk& bag,
                                                      const InlineCallOptions& options) {
  const int64_t row_count = request.rows;
  const int64_t row_bytes = request.width * Info(request.dtype).size;
  const int64_t byte_count = row_count * row_bytes;
  if (bag.input.byte_count() != byte_count || bag.output.byte_count() != byte_count) {
    return MakeInvalidArgumentError("the input and the output must have ", byte_count,
                                    " bytes; got ", bag.input.byte_count(), " and ",
                                    bag.output.byte_count());
  }
  if (bag.input.is_on_device() && byte_count > 0)
    return EnqueueOnDevice(std::move(request), bag, options.thread_count);

  int64_t chunk_row_count = std::max<int64_t>(1, kMaxChunkBytes / std::max<int64_t>(1, row_bytes));
  if (!GetGpuIndex() && row_count > 0) {
    chunk_row_count = BalanceChunkRowCount(
        row_count, std::min(chunk_row_count, kMaxCpuChunkRowCount), options.thread_count);
  }
  const auto get_chunk = [&](int64_t index) -> absl::StatusOr<Chunk> {
    const int64_t first_row = index * chunk_row_count;
    const int64_t count = std::min(chunk_row_count, row_count - first_row);
    return RowChunk{SliceItems(bag.input, row_count, first_row, count),
                    SliceItems(bag.output, row_count, first_row, count)};
  };
  return RunOnHost(std::move(request), {DivideRoundingUp(row_count, chunk_row_count), get_chunk},
                   DiscardResult, options);
}

absl::StatusOr<SessionInfo> InlineEngine::StylizePixels(TileOptions request,
                                                        const PixelChunk& batch,
                                                        const InlineCallOptions& options) {
  if (batch.input.is_on_device())
    return EnqueueOnDevice(std::move(request), batch, options.thread_count);

  const int64_t chunk_tile_count =
      GetGpuIndex() && request.view.HasStyle() ? kGpuChunkTileCount : 1;
  const auto get_chunk = [&](int64_t index) -> absl::StatusOr<Chunk> {
    const int64_t first_tile = index * chunk_tile_count;
    PixelChunk chunk = batch;
    chunk.first_index += first_tile;
    chunk.tile_count = std::min(chunk_tile_count, batch.tile_count - first_tile);
    chunk.input = SliceItems(batch.input, batch.tile_count, first_tile, chunk.tile_count);
    chunk.output = SliceItems(batch.output, batch.tile_count, first_tile, chunk.tile_count);
    return chunk;
  };
  return RunOnHost(std::move(request),
                   {DivideRoundingUp(batch.tile_count, chunk_tile_count), get_chunk}, DiscardResult,
                   options);
}

absl::StatusOr<SessionInfo> InlineEngine::ProcessTiles(RequestOptions request, int64_t tile_count,
                                                       absl::FunctionRef<Tile(int64_t)> get_tile,
                                                       ResultConsumer consume_result,
                                                       const InlineCallOptions& options) {
  const auto get_chunk = [&](int64_t index) -> absl::StatusOr<Chunk> {
    return TileChunk{static_cast<uint64_t>(index), get_tile(index)};
  };
  return RunOnHost(std::move(request), {tile_count, get_chunk}, consume_result, options);
}

absl::StatusOr<SessionInfo> InlineEngine::ProcessSlide(RequestOptions request,
                                                       const ServerFile& file,
                                                       FileContents& contents,
                                                       ResultConsumer consume_result,
                                                       const InlineCallOptions& options) {
  if (!data_root_) {
    return absl::FailedPreconditionError(
        "the request names a file, but the engine was created without data_root");
  }
  Randomness& randomness = GetRandomness(request);
  ABSL_ASSIGN_OR_RETURN(const Path path, data_root_->ResolvePath(file.path));
  ABSL_ASSIGN_OR_RETURN(SampledFile slide, OpenSlideCancellably(path, file, randomness, options));
  randomness.key = slide.key;
  contents = std::move(slide.contents);
  const auto tile_indices = std::span(contents.sampled_indices).subspan(file.skip);
  const int side = contents.grid.value().side;
  const auto get_chunk = [&](int64_t index) -> absl::StatusOr<Chunk> {
    ABSL_ASSIGN_OR_RETURN(std::string pixels, slide.read_items(tile_indices.subspan(index, 1)));
    return TileChunk{static_cast<uint64_t>(tile_indices[index]),
                     {.size = {side, side}, .bytes = std::move(pixels)}};
  };
  const ChunkSource source{std::ssize(tile_indices), get_chunk, /*is_expensive=*/true};
  ABSL_ASSIGN_OR_RETURN(SessionInfo info,
                        RunOnHost(std::move(request), source, consume_result, options));
  info.file = &contents;
  return info;
}

}  // namespace slideaug
