#include "core/base/random_access_reader.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace slideaug {
namespace {

constexpr int64_t kBlockBytes = 2 << 20;

absl::Status ValidateRange(int64_t offset, int64_t byte_count, int64_t size_bytes) {
  if (offset >= 0 && byte_count >= 0 && offset <= size_bytes && byte_count <= size_bytes - offset)
    return absl::OkStatus();
  return MakeInvalidArgumentError("the file is truncated: cannot read ", byte_count,
                                  " bytes at offset ", offset, " of ", size_bytes);
}

// An error of `check` takes precedence, because it is the cause of any read error.
RandomAccessReader AddCheckAfterRead(const RandomAccessReader& reader,
                                     std::function<absl::Status()> check) {
  return {reader.size(),
          [reader, check = std::move(check)](int64_t offset, std::span<char> output) {
            const absl::Status read_status = reader.ReadInto(offset, output);
            absl::Status status = check();
            status.Update(read_status);
            return status;
          }};
}

}  // namespace

RandomAccessReader::RandomAccessReader(int64_t size_bytes, ReadFunction read_function)
    : size_(size_bytes),
      read_function_(std::make_shared<const ReadFunction>(std::move(read_function))) {}

RandomAccessReader::RandomAccessReader(std::string bytes) : size_(std::ssize(bytes)) {
  read_function_ = std::make_shared<const ReadFunction>(
      [bytes = std::move(bytes)](int64_t offset, std::span<char> output) {
        bytes.copy(output.data(), output.size(), offset);
        return absl::OkStatus();
      });
}

absl::StatusOr<RandomAccessReader> RandomAccessReader::FromFile(const Path& path) {
  ABSL_RETURN_IF_ERROR(ValidateReadableFile(path));
  FILE* file = fopen(path.c_str(), "rbe");
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot be read");
  const std::shared_ptr<FILE> shared_file(file, fclose);
  const int descriptor = fileno(file);
  ABSL_ASSIGN_OR_RETURN(const FileVersion version, FileVersion::FromDescriptor(descriptor));
  return AddCheckAfterRead(FromOpenFile(shared_file, version.size_bytes),
                           [=] { return version.ValidateUnchanged(descriptor); });
}

RandomAccessReader RandomAccessReader::WithVersionCheck(Path path, FileVersion version) const {
  return AddCheckAfterRead(
      *this, [path = std::move(path), version] { return version.ValidateUnchanged(path); });
}

RandomAccessReader RandomAccessReader::FromOpenFile(std::shared_ptr<FILE> file,
                                                    int64_t size_bytes) {
  auto read_range = [file = std::move(file)](int64_t offset, std::span<char> output) {
    while (!output.empty()) {
      const ssize_t bytes_read = pread(fileno(file.get()), output.data(), output.size(), offset);
      if (bytes_read <= 0) {
        return absl::DataLossError(
            absl::StrCat("failed to read ", output.size(), " bytes at offset ", offset));
      }
      offset += bytes_read;
      output = output.subspan(bytes_read);
    }
    return absl::OkStatus();
  };
  return {size_bytes, std::move(read_range)};
}

RandomAccessReader RandomAccessReader::FromRows(int64_t row_count, int64_t row_bytes,
                                                ReadRowsFunction read_rows) {
  auto read_range = [row_bytes, read_rows = std::move(read_rows)](int64_t offset,
                                                                  std::span<char> output) {
    const int64_t first_row_index = offset / row_bytes;
    const int64_t covering_row_count =
        (offset + std::ssize(output) - 1) / row_bytes + 1 - first_row_index;
    return ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, [&]() -> absl::Status {
      if (covering_row_count * row_bytes == std::ssize(output))
        return read_rows(first_row_index, covering_row_count, output.data());
      std::string rows(covering_row_count * row_bytes, '\0');
      ABSL_RETURN_IF_ERROR(read_rows(first_row_index, covering_row_count, rows.data()));
      rows.copy(output.data(), output.size(), offset % row_bytes);
      return absl::OkStatus();
    });
  };
  return {row_count * row_bytes, std::move(read_range)};
}

RandomAccessReader RandomAccessReader::Concatenate(std::vector<RandomAccessReader> parts) {
  int64_t total_bytes = 0;
  for (const RandomAccessReader& part : parts) total_bytes += part.size();
  auto read_range = [parts = std::move(parts)](int64_t offset,
                                               std::span<char> output) -> absl::Status {
    for (const RandomAccessReader& part : parts) {
      if (offset < part.size()) {
        const size_t byte_count = std::min<size_t>(output.size(), part.size() - offset);
        ABSL_RETURN_IF_ERROR(part.ReadInto(offset, output.first(byte_count)));
        output = output.subspan(byte_count);
      }
      offset = std::max<int64_t>(0, offset - part.size());
    }
    return absl::OkStatus();
  };
  return {total_bytes, std::move(read_range)};
}

absl::StatusOr<RandomAccessReader> RandomAccessReader::Slice(int64_t offset,
                                                             int64_t byte_count) const {
  ABSL_RETURN_IF_ERROR(ValidateRange(offset, byte_count, size_));
  return RandomAccessReader(byte_count,
                            [parent = *this, offset](int64_t slice_offset, std::span<char> output) {
                              return parent.ReadInto(offset + slice_offset, output);
                            });
}

absl::Status RandomAccessReader::ReadInto(int64_t offset, std::span<char> output) const {
  ABSL_RETURN_IF_ERROR(ValidateRange(offset, std::ssize(output), size_));
  return output.empty() ? absl::OkStatus() : (*read_function_)(offset, output);
}

absl::StatusOr<std::string> RandomAccessReader::Read(int64_t offset, int64_t byte_count) const {
  // Validates before allocating, since `byte_count` may come from a corrupt file.
  ABSL_RETURN_IF_ERROR(ValidateRange(offset, byte_count, size_));
  std::string bytes(byte_count, '\0');
  ABSL_RETURN_IF_ERROR(ReadInto(offset, bytes));
  return bytes;
}

absl::Status RandomAccessReader::ForEachBlock(
    int64_t alignment_bytes,
    absl::FunctionRef<absl::Status(std::string_view)> consume_block) const {
  std::string block;
  for (int64_t offset = 0; offset < size_; offset += std::ssize(block)) {
    block.resize(
        std::min(std::max(alignment_bytes, kBlockBytes / alignment_bytes * alignment_bytes),
                 size_ - offset));
    ABSL_RETURN_IF_ERROR(ReadInto(offset, block));
    ABSL_RETURN_IF_ERROR(consume_block(block));
  }
  return absl::OkStatus();
}

absl::Status RandomAccessReader::WriteToFile(const Path& path) const {
  std::ofstream file(path, std::ios::binary);
  const auto get_stream_status = [&] {
    return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot be written");
  };
  ABSL_RETURN_IF_ERROR(ForEachBlock(1, [&](std::string_view block) {
    file << block;
    return get_stream_status();
  }));
  file.close();
  return get_stream_status();
}

}  // namespace slideaug
