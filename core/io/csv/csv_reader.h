#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/random_access_reader.h"

namespace slideaug {

struct CsvOptions {
  char delimiter = ',';
  // Bounds the reader's memory. Excludes the line ending.
  int64_t max_record_bytes = 1 << 20;
};

struct CsvPosition {
  int64_t offset = 0;
  int64_t line_number = 1;
};

// A streaming reader of RFC 4180 records, used for both feature bags and label tables.
//
// - Lines end in LF, CRLF or CR. A UTF-8 byte-order mark at offset 0 is skipped.
// - A field that starts with a quote may contain delimiters, line endings and doubled quotes. Any
//   other quote is an ordinary character. Whitespace around a field is removed.
// - An unclosed quote, or text after a closing quote, is an error.
// - Records may differ in length. An empty line is a record with one empty field.
// - The encoding is not validated.
//
// Errors do not include the line number, so that each caller can format it; see position(). The
// reader must not be advanced after an error. Not thread-safe.
class CsvReader {
 public:
  // `start` must be the beginning of a record.
  explicit CsvReader(RandomAccessReader input, CsvOptions options = {}, CsvPosition start = {});

  // Advances to the next record and validates its quotes. Returns false at the end of the input.
  absl::StatusOr<bool> ReadRecord();

  // Advances by one line without interpreting quotes, for free text such as a title. Returns false
  // at the end of the input.
  absl::StatusOr<bool> ReadLine();

  // The start of the current record or line, or of the one that failed.
  CsvPosition position() const { return position_; }

  // The raw text of the current record or line, without its line ending. Valid until the reader
  // advances.
  std::string_view text() const { return text_; }

  // Returns the unquoted fields of the record that ReadRecord has just read. Valid until the next
  // call of a non-const method.
  std::span<const std::string_view> SplitFields();

 private:
  absl::StatusOr<bool> Advance(bool parse_quotes);
  // Discards the bytes before the current record and appends the next block of the input.
  absl::Status FillBuffer();

  RandomAccessReader input_;
  CsvOptions options_;
  CsvPosition position_;
  CsvPosition next_position_;
  std::vector<char> buffer_;
  int64_t buffer_offset_;  // Input offset of buffer_[0].
  std::string_view text_;
  std::vector<std::string_view> fields_;
  std::vector<char> unescaped_text_;  // Backs the fields that contain doubled quotes.
};

}  // namespace slideaug
