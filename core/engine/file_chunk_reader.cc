#include "core/engine/file_chunk_reader.h"

#include <algorithm>

namespace slideaug {
namespace {

// Runs a function on a host thread.
class FunctionTask final : public Task {
 public:
  using Function = absl::AnyInvocable<absl::Status(ChunkResult&)>;

  explicit FunctionTask(Function function) : function_(std::move(function)) {}
  absl::Status Preprocess() override { return function_(result); }

 private:
  Function function_;
};

// `indices` is part of the file's `sampled_indices`; the result's `first_index` is its offset
// there.
std::unique_ptr<Task> CreateReadTask(std::shared_ptr<const SampledFile> file,
                                     std::span<const int64_t> indices) {
  const int64_t byte_count = std::ssize(indices) * file->item_bytes;
  const uint64_t first_position = indices.data() - file->contents.sampled_indices.data();
  auto task = std::make_unique<FunctionTask>(
      [file = std::move(file), indices](ChunkResult& result) -> absl::Status {
        ABSL_ASSIGN_OR_RETURN(std::string bytes, file->read_items(indices));
        if (const std::optional<TileGrid>& grid = file->contents.grid) {
          result.tile = {.size = {grid->side, grid->side}, .bytes = std::move(bytes)};
        } else {
          result.rows = Buffer::FromString(std::move(bytes));
        }
        return absl::OkStatus();
      });
  task->byte_count = byte_count;
  task->result = {.first_index = first_position, .item_count = std::ssize(indices)};
  return task;
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileChunkReader>> FileChunkReader::Start(
    FileKind kind, ServerFile request, Randomness randomness, const DataRoot& root,
    std::unique_ptr<TaskQueue> queue) {
  auto reader = std::make_unique<FileChunkReader>();
  reader->root_ = &root;
  reader->skip_count_ = request.skip;
  reader->queue_ = std::move(queue);
  auto open_file = [kind, &root, request = std::move(request), randomness = std::move(randomness),
                    file = reader->file_, stop_token = reader->stop_source_.get_token()](
                       ChunkResult& /*result*/) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const Path path, root.ResolvePath(request.path));
    ABSL_ASSIGN_OR_RETURN(*file, kind == FileKind::kBag
                                     ? OpenBagFile(path, request, randomness)
                                     : OpenSlideFile(path, request, randomness, stop_token));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(reader->queue_->Push(std::make_unique<FunctionTask>(std::move(open_file))));
  return reader;
}

absl::StatusOr<const SampledFile*> FileChunkReader::PollFile() {
  if (is_open_) return file_.get();
  const std::optional<ChunkResult> result = queue_->PopResult();
  if (!result) return nullptr;
  ABSL_RETURN_IF_ERROR(root_->RedactStatus(result->status));
  is_open_ = true;
  unscheduled_indices_ = std::span(file_->contents.sampled_indices).subspan(skip_count_);
  return file_.get();
}

absl::Status FileChunkReader::ScheduleReads() {
  while (!unscheduled_indices_.empty() && queue_->HasCapacity()) {
    const size_t count = std::min<size_t>(unscheduled_indices_.size(), file_->items_per_chunk);
    ABSL_RETURN_IF_ERROR(queue_->Push(CreateReadTask(file_, unscheduled_indices_.first(count))));
    unscheduled_indices_ = unscheduled_indices_.subspan(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Chunk>> FileChunkReader::PollChunk() {
  std::optional<ChunkResult> result = queue_->PopResult();
  if (result) result->reservation.reset();  // The session reserves the chunk again.
  ABSL_RETURN_IF_ERROR(ScheduleReads());
  if (!result) return std::nullopt;
  ABSL_RETURN_IF_ERROR(root_->RedactStatus(result->status));
  const std::span<const int64_t> indices =
      std::span(file_->contents.sampled_indices).subspan(result->first_index, result->item_count);
  if (file_->contents.grid)
    return TileChunk{static_cast<uint64_t>(indices[0]), std::move(result->tile)};
  return RowChunk{result->rows, result->rows, {indices.begin(), indices.end()}};
}

}  // namespace slideaug
