#pragma once

#include <functional>
#include <memory>

#include "core/api/session.h"
#include "core/engine/device_context.h"
#include "core/engine/prepared_request.h"

namespace slideaug {

// A session whose caller submits the chunks. It turns each chunk into a task of the request's model
// and queues that in the device's pipeline.
class ChunkSession final : public Session {
 public:
  // Validates the request, whose randomness has a seed. `options.file` is not used.
  static absl::StatusOr<std::unique_ptr<Session>> Open(SessionOptions options,
                                                       const DeviceContext& device,
                                                       MemoryBudget& budget,
                                                       std::function<void()> on_result);

  absl::StatusOr<const SessionInfo*> PollInfo() override { return &request_.info; }
  Buffer AllocateBuffer(size_t byte_count) const override {
    return device_.AllocateBuffer(byte_count);
  }
  bool HasCapacity() const override { return queue_->HasCapacity(); }
  absl::Status SubmitChunk(Chunk chunk) override;
  absl::Status CloseInput() override;
  absl::StatusOr<std::optional<ChunkResult>> PollResult() override;
  bool HasPendingResults() const override { return !queue_->IsEmpty(); }

 private:
  explicit ChunkSession(const DeviceContext& device) : device_(device) {}

  const DeviceContext& device_;
  std::optional<int> device_index_;
  PreparedRequest request_;
  std::unique_ptr<TaskQueue> queue_;
  bool input_closed_ = false;
};

// The pipeline that serves the request.
PipelineKind GetPipelineKind(const SessionOptions& options);

}  // namespace slideaug
