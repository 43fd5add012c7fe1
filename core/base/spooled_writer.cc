#include "core/base/spooled_writer.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>

namespace slideaug {
namespace {

constexpr int64_t kMaxBufferBytes = 2 << 20;

}  // namespace

absl::Status SpooledWriter::Append(std::string_view bytes) {
  if (std::ssize(buffer_) + std::ssize(bytes) < kMaxBufferBytes) {
    buffer_ += bytes;
    return absl::OkStatus();
  }
  const auto make_write_error = [&] {
    return AnnotateStatus(destination_path_.string(),
                          absl::ErrnoToStatus(errno, "cannot be written"));
  };
  if (!spill_file_) {
    std::error_code ignored_error;  // mkstemp reports a missing directory.
    std::filesystem::create_directories(destination_path_.parent_path(), ignored_error);
    std::string spill_path = destination_path_.parent_path() / ".slideaug-XXXXXX";
    const int descriptor = mkstemp(spill_path.data());
    if (descriptor < 0) return make_write_error();
    unlink(spill_path.c_str());
    spill_file_.reset(fdopen(descriptor, "w+b"), fclose);
  }
  for (const std::string_view part : {std::string_view(buffer_), bytes}) {
    if (fwrite(part.data(), 1, part.size(), spill_file_.get()) != part.size())
      return make_write_error();
    spilled_bytes_ += std::ssize(part);
  }
  if (fflush(spill_file_.get()) != 0) return make_write_error();
  buffer_.clear();
  return absl::OkStatus();
}

RandomAccessReader SpooledWriter::Finish() && {
  return RandomAccessReader::Concatenate(
      {RandomAccessReader::FromOpenFile(std::move(spill_file_), spilled_bytes_),
       RandomAccessReader(std::move(buffer_))});
}

}  // namespace slideaug
