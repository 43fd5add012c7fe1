// The tokenizer is local because no packaged library both streams and rejects malformed quotes.
// Arrow's CSV reader accepts an unclosed quote, counts records instead of lines, and requires equal
// record lengths.

#include "core/io/csv/csv_reader.h"

#include <algorithm>

#include "absl/strings/ascii.h"

namespace slideaug {
namespace {

constexpr int64_t kBlockBytes = 128 << 10;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// The Find and Skip functions return text.size() if they reach the end of `text`.

size_t FindCharacter(std::string_view text, size_t start_index, char character) {
  return std::min(text.find(character, start_index), text.size());
}

// Two memchr calls are much faster than find_first_of. The window stops the search for LF from
// scanning all of `text` for every line of a file with CR line endings.
size_t FindLineEnding(std::string_view text, size_t start_index) {
  constexpr size_t kWindowBytes = 2048;
  for (; start_index < text.size(); start_index += kWindowBytes) {
    const std::string_view window = text.substr(start_index, kWindowBytes);
    const size_t index = FindCharacter(window.substr(0, window.find('\n')), 0, '\r');
    if (index < window.size()) return start_index + index;
  }
  return text.size();
}

size_t FindClosingQuote(std::string_view text, size_t opening_index) {
  size_t index = FindCharacter(text, opening_index + 1, '"');
  while (index + 1 < text.size() && text[index + 1] == '"')
    index = FindCharacter(text, index + 2, '"');
  return index;
}

bool IsPadding(char character, char delimiter) {
  return character <= ' ' && absl::ascii_isspace(character) && character != delimiter &&
         character != '\n' && character != '\r';
}

size_t SkipPadding(std::string_view text, size_t index, char delimiter) {
  while (index < text.size() && IsPadding(text[index], delimiter)) ++index;
  return std::min(index, text.size());
}

// `text` starts at a record boundary, and `index` is outside any quoted field.
bool IsFieldStart(std::string_view text, size_t index, char delimiter) {
  while (index > 0 && IsPadding(text[index - 1], delimiter)) --index;
  return index == 0 || text[index - 1] == delimiter;
}

size_t GetLineEndingBytes(std::string_view text, size_t index) {
  return text.substr(index).starts_with("\r\n") ? 2 : 1;
}

int64_t CountLines(std::string_view text) {
  int64_t line_count = 1;
  for (size_t index = FindLineEnding(text, 0); index < text.size();
       index = FindLineEnding(text, index + GetLineEndingBytes(text, index)))
    ++line_count;
  return line_count;
}

struct RecordExtent {
  size_t end_index = 0;  // Index of the record's line ending, or the size of the scanned text.
  bool is_multiline = false;
  bool has_unclosed_quote = false;
};

// Finds the end of the record at the start of `text`.
absl::StatusOr<RecordExtent> ScanRecord(std::string_view text, char delimiter) {
  RecordExtent extent{.end_index = FindLineEnding(text, 0)};
  for (size_t index = 0; index < extent.end_index; ++index) {
    if (text[index] != '"') index = FindCharacter(text.substr(0, extent.end_index), index, '"');
    if (index == extent.end_index || !IsFieldStart(text, index, delimiter)) continue;
    index = FindClosingQuote(text, index);
    if (index == text.size()) return RecordExtent{.end_index = index, .has_unclosed_quote = true};
    if (index > extent.end_index)
      extent = {.end_index = FindLineEnding(text, index), .is_multiline = true};
    index = SkipPadding(text, index + 1, delimiter);
    if (index < extent.end_index && text[index] != delimiter) {
      return MakeInvalidArgumentError(
          "unexpected text after a closing quotation mark; close every quoted field, and double "
          "any quotation mark inside it");
    }
  }
  return extent;
}

// Appends `field` to `storage` with doubled quotes collapsed, and returns the appended text.
std::string_view UnescapeField(std::string_view field, std::vector<char>& storage) {
  const size_t start_index = storage.size();
  for (size_t index = 0; index < field.size(); index += field[index] == '"' ? 2 : 1)
    storage.push_back(field[index]);
  return std::string_view(storage).substr(start_index);
}

}  // namespace

CsvReader::CsvReader(RandomAccessReader input, CsvOptions options, CsvPosition start)
    : input_(std::move(input)), options_(options), position_(start) {
  // A read error here is reported by the first FillBuffer call.
  if (start.offset == 0 &&
      input_.Read(0, std::ssize(kByteOrderMark)).value_or("") == kByteOrderMark)
    position_.offset = std::ssize(kByteOrderMark);
  next_position_ = position_;
  buffer_offset_ = position_.offset;
}

absl::StatusOr<bool> CsvReader::ReadRecord() { return Advance(/*parse_quotes=*/true); }

absl::StatusOr<bool> CsvReader::ReadLine() { return Advance(/*parse_quotes=*/false); }

absl::StatusOr<bool> CsvReader::Advance(bool parse_quotes) {
  position_ = next_position_;
  text_ = {};
  if (position_.offset >= input_.size()) return false;
  while (true) {
    const std::string_view buffered_text =
        std::string_view(buffer_).substr(position_.offset - buffer_offset_);
    ABSL_ASSIGN_OR_RETURN(const RecordExtent extent,
                          parse_quotes
                              ? ScanRecord(buffered_text, options_.delimiter)
                              : RecordExtent{.end_index = FindLineEnding(buffered_text, 0)});
    if (std::cmp_greater(extent.end_index, options_.max_record_bytes)) {
      return MakeInvalidArgumentError(
          "a record must be at most ", options_.max_record_bytes, " bytes long",
          extent.has_unclosed_quote ? "; a quotation mark is not closed" : "");
    }
    // One byte after the line ending must be buffered to distinguish CR from CRLF.
    if (extent.end_index + 1 >= buffered_text.size() &&
        position_.offset + std::ssize(buffered_text) < input_.size()) {
      ABSL_RETURN_IF_ERROR(FillBuffer());
      continue;
    }
    if (extent.has_unclosed_quote)
      return MakeInvalidArgumentError("a quotation mark is not closed");
    text_ = buffered_text.substr(0, extent.end_index);
    next_position_.offset +=
        static_cast<int64_t>(text_.size() + GetLineEndingBytes(buffered_text, text_.size()));
    next_position_.line_number += extent.is_multiline ? CountLines(text_) : 1;
    return true;
  }
}

absl::Status CsvReader::FillBuffer() {
  buffer_.erase(buffer_.begin(), buffer_.begin() + (position_.offset - buffer_offset_));
  buffer_offset_ = position_.offset;
  const int64_t retained_bytes = std::ssize(buffer_);
  // Advance rescans an incomplete record, so geometric growth keeps a long record's cost linear.
  buffer_.resize(std::min(retained_bytes + std::max(kBlockBytes, retained_bytes),
                          input_.size() - buffer_offset_));
  return input_.ReadInto(buffer_offset_ + retained_bytes,
                         std::span(buffer_).subspan(retained_bytes));
}

std::span<const std::string_view> CsvReader::SplitFields() {
  const std::string_view text = text_;
  const char delimiter = options_.delimiter;
  fields_.clear();
  unescaped_text_.clear();
  unescaped_text_.reserve(text.size());  // Reallocation would invalidate earlier fields.
  for (size_t index = 0; index <= text.size(); ++index) {
    const size_t start_index = SkipPadding(text, index, delimiter);
    if (start_index < text.size() && text[start_index] == '"') {
      const size_t closing_index = FindClosingQuote(text, start_index);
      const std::string_view field = text.substr(start_index + 1, closing_index - start_index - 1);
      fields_.push_back(field.contains('"') ? UnescapeField(field, unescaped_text_) : field);
      index = SkipPadding(text, closing_index + 1, delimiter);
    } else {
      index = FindCharacter(text, start_index, delimiter);
      size_t end_index = index;
      while (end_index > start_index && IsPadding(text[end_index - 1], delimiter)) --end_index;
      fields_.push_back(text.substr(start_index, end_index - start_index));
    }
  }
  return fields_;
}

}  // namespace slideaug
