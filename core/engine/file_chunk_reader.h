#pragma once

#include <memory>
#include <optional>
#include <stop_token>

#include "core/engine/data_root.h"
#include "core/engine/pipeline.h"
#include "core/engine/sampled_file.h"

namespace slideaug {

// Opens a file under the data root and reads its chunks ahead, in order. The reads run in their own
// pipeline, so that a slow disk delays no model. No method blocks. Not thread-safe.
class FileChunkReader {
 public:
  enum class FileKind : uint8_t { kBag, kSlide };

  // `root` must outlive the pipeline of `queue`.
  static absl::StatusOr<std::unique_ptr<FileChunkReader>> Start(FileKind kind, ServerFile request,
                                                                Randomness randomness,
                                                                const DataRoot& root,
                                                                std::unique_ptr<TaskQueue> queue);
  // Cancels the reads, and tissue detection if it is running.
  ~FileChunkReader() { stop_source_.request_stop(); }

  // Returns null until the file is open.
  absl::StatusOr<const SampledFile*> PollFile();
  // Requires an open file. Returns nullopt if the next chunk has not been read yet.
  absl::StatusOr<std::optional<Chunk>> PollChunk();
  bool IsExhausted() const { return is_open_ && unscheduled_indices_.empty() && queue_->IsEmpty(); }

 private:
  absl::Status ScheduleReads();

  const DataRoot* root_ = nullptr;
  int64_t skip_count_ = 0;
  std::unique_ptr<TaskQueue> queue_;
  // Shared with the tasks, which may outlive the reader.
  std::shared_ptr<SampledFile> file_ = std::make_shared<SampledFile>();
  bool is_open_ = false;
  std::span<const int64_t> unscheduled_indices_;
  std::stop_source stop_source_;
};

}  // namespace slideaug
