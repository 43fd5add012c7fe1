#include "core/engine/chunk_session.h"

#include "core/base/status.h"
#include "core/models/views/view_task.h"

namespace slideaug {

PipelineKind GetPipelineKind(const SessionOptions& options) {
  using enum PipelineKind;
  if (const auto* tiles = std::get_if<TileOptions>(&options.request)) {
    if (tiles->view.HasStyle()) return kStyles;
    return options.device_index ? kDeviceViews : kViews;
  }
  return std::holds_alternative<BagRequest>(options.request) ? kBags : kEmbeddings;
}

absl::StatusOr<std::unique_ptr<Session>> ChunkSession::Open(SessionOptions options,
                                                            const DeviceContext& device,
                                                            MemoryBudget& budget,
                                                            std::function<void()> on_result) {
  std::unique_ptr<ChunkSession> session(new ChunkSession(device));
  session->device_index_ = options.device_index;
  const PipelineKind kind = GetPipelineKind(options);
  const auto find_model = std::bind_front(&ModelRegistry::FindModel, &device.registry());
  ABSL_ASSIGN_OR_RETURN(session->request_,
                        PrepareRequest(std::move(options.request), budget, find_model));
  const Model* model =
      kind == PipelineKind::kDeviceViews ? &GetViewModel() : session->request_.model;
  ABSL_ASSIGN_OR_RETURN(session->queue_, device.GetPipeline(kind).OpenQueue(
                                             model, options.caller_id, std::move(on_result)));
  return session;
}

absl::Status ChunkSession::SubmitChunk(Chunk chunk) {
  if (input_closed_) return absl::FailedPreconditionError("SubmitChunk called after CloseInput");
  ABSL_RETURN_IF_ERROR(ValidateChunkLocation(chunk, device_index_));
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Task> task,
                        request_.task_factory->CreateTask(std::move(chunk)));
  return queue_->Push(std::move(task));
}

absl::Status ChunkSession::CloseInput() {
  input_closed_ = true;
  queue_->Close();
  return request_.task_factory->CheckInputComplete();
}

absl::StatusOr<std::optional<ChunkResult>> ChunkSession::PollResult() {
  std::optional<ChunkResult> result = queue_->PopResult();
  if (result) {
    ABSL_RETURN_IF_ERROR(device_.CheckDevice());
  }
  return result;
}

}  // namespace slideaug
