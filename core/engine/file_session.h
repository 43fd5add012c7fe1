#pragma once

#include <functional>
#include <memory>

#include "core/api/session.h"
#include "core/engine/file_chunk_reader.h"

namespace slideaug {

// A session whose chunks come from a file. Once the file is open, it opens a ChunkSession and
// submits the file's chunks to it whenever the caller polls for a result.
class FileSession final : public Session {
 public:
  using SessionOpener = std::function<absl::StatusOr<std::unique_ptr<Session>>(RequestOptions)>;

  // `skip_count` is the number of sampled items that `reader` leaves out.
  FileSession(RequestOptions request, int64_t skip_count, std::unique_ptr<FileChunkReader> reader,
              SessionOpener open_session)
      : request_(std::move(request)),
        skip_count_(skip_count),
        reader_(std::move(reader)),
        open_session_(std::move(open_session)) {}

  absl::StatusOr<const SessionInfo*> PollInfo() override;
  Buffer AllocateBuffer(size_t byte_count) const override { return Buffer::Allocate(byte_count); }
  // Always true, so that a transport keeps reading and notices the end of its input.
  bool HasCapacity() const override { return true; }
  // Always fails.
  absl::Status SubmitChunk(Chunk chunk) override;
  absl::Status CloseInput() override { return absl::OkStatus(); }
  absl::StatusOr<std::optional<ChunkResult>> PollResult() override;
  bool HasPendingResults() const override;

 private:
  absl::Status SubmitFileChunks();

  RequestOptions request_;  // Moved to `session_`.
  const int64_t skip_count_;
  const std::unique_ptr<FileChunkReader> reader_;
  const SessionOpener open_session_;
  std::unique_ptr<Session> session_;  // Null until the file is open.
  SessionInfo info_;
};

}  // namespace slideaug
