#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/file_version.h"
#include "core/base/files.h"
#include "core/base/status.h"

namespace slideaug {

// An immutable byte sequence that is read on demand, so it may be larger than memory. Copies share
// the underlying source. Thread-safe.
class RandomAccessReader {
 public:
  // Fills `output` from `offset`. The range is non-empty and within bounds.
  using ReadFunction = std::function<absl::Status(int64_t offset, std::span<char> output)>;
  using ReadRowsFunction =
      std::function<absl::Status(int64_t first_row_index, int64_t row_count, char* output)>;

  RandomAccessReader() = default;
  RandomAccessReader(int64_t size_bytes, ReadFunction read_function);
  explicit RandomAccessReader(std::string bytes);

  // The file stays open until the last copy of the reader is destroyed. Reads fail once the file
  // has been modified.
  static absl::StatusOr<RandomAccessReader> FromFile(const Path& path);
  // Reads the first `size_bytes` bytes of `file`, without using its file position.
  static RandomAccessReader FromOpenFile(std::shared_ptr<FILE> file, int64_t size_bytes);
  // Adapts a source that can only be read in whole rows.
  static RandomAccessReader FromRows(int64_t row_count, int64_t row_bytes,
                                     ReadRowsFunction read_rows);
  static RandomAccessReader Concatenate(std::vector<RandomAccessReader> parts);

  // Returns a reader whose reads fail once the file at `path` no longer has `version`.
  RandomAccessReader WithVersionCheck(Path path, FileVersion version) const;

  int64_t size() const { return size_; }

  // These report an out-of-bounds range as a truncated file.
  absl::StatusOr<RandomAccessReader> Slice(int64_t offset, int64_t byte_count) const;
  absl::Status ReadInto(int64_t offset, std::span<char> output) const;
  absl::StatusOr<std::string> Read(int64_t offset, int64_t byte_count) const;
  absl::StatusOr<std::string> ReadAll() const { return Read(0, size_); }

  // Passes the contents to `consume_block` in order, in blocks of about 2 MiB that start at
  // multiples of `alignment_bytes`.
  absl::Status ForEachBlock(int64_t alignment_bytes,
                            absl::FunctionRef<absl::Status(std::string_view)> consume_block) const;
  absl::Status WriteToFile(const Path& path) const;

 private:
  int64_t size_ = 0;
  std::shared_ptr<const ReadFunction> read_function_;
};

}  // namespace slideaug
