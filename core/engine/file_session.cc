#include "core/engine/file_session.h"

#include "core/engine/chunk_session.h"

namespace slideaug {

absl::StatusOr<const SessionInfo*> FileSession::PollInfo() {
  if (session_) return &info_;
  ABSL_ASSIGN_OR_RETURN(const SampledFile* file, reader_->PollFile());
  if (file == nullptr) return nullptr;
  const FileContents& contents = file->contents;
  GetRandomness(request_).key = file->key;
  if (auto* bag = std::get_if<BagRequest>(&request_)) {
    bag->dtype = contents.dtype;
    bag->width = contents.width;
    bag->first_row = skip_count_;
    bag->rows = std::ssize(contents.sampled_indices) - skip_count_;
    if (bag->options.encoder.empty()) bag->options.encoder = contents.encoder;
  }
  ABSL_ASSIGN_OR_RETURN(session_, open_session_(std::move(request_)));
  ABSL_ASSIGN_OR_RETURN(const SessionInfo* info, session_->PollInfo());
  info_ = *info;
  info_.file = &contents;
  return &info_;
}

absl::Status FileSession::SubmitChunk(Chunk /*chunk*/) {
  return MakeInvalidArgumentError(
      "a request that names a file must send only its header; got data");
}

absl::StatusOr<std::optional<ChunkResult>> FileSession::PollResult() {
  ABSL_ASSIGN_OR_RETURN(const SessionInfo* info, PollInfo());
  if (info == nullptr) return std::nullopt;
  // Polling first frees capacity for the next chunk.
  ABSL_ASSIGN_OR_RETURN(std::optional<ChunkResult> result, session_->PollResult());
  ABSL_RETURN_IF_ERROR(SubmitFileChunks());
  return result;
}

absl::Status FileSession::SubmitFileChunks() {
  while (session_->HasCapacity()) {
    ABSL_ASSIGN_OR_RETURN(std::optional<Chunk> chunk, reader_->PollChunk());
    if (!chunk) break;
    ABSL_RETURN_IF_ERROR(session_->SubmitChunk(*std::move(chunk)));
  }
  return reader_->IsExhausted() ? session_->CloseInput() : absl::OkStatus();
}

bool FileSession::HasPendingResults() const {
  return !session_ || !reader_->IsExhausted() || session_->HasPendingResults();
}

}  // namespace slideaug
