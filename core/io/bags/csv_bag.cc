#include "core/io/bags/csv_bag.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <fstream>
#include <optional>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/io/bags/csv_bag_format.h"
#include "core/io/csv/csv_reader.h"

namespace slideaug {
namespace {

// The header must be within this many non-blank lines. Any earlier lines are a title.
constexpr size_t kMaxHeaderSearchLineCount = 10;

struct CsvBagIndex {
  CsvBagFormat format;
  std::vector<CsvPosition> row_positions;
};

template <typename Result>
Result AnnotateWithLineNumber(const CsvReader& reader, Result result) {
  if (result.ok()) return result;
  return AnnotateStatus(absl::StrCat("line ", reader.position().line_number), std::move(result));
}

// Returns false at the end of the file.
absl::StatusOr<bool> ReadNonBlankRecord(CsvReader& reader) {
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const bool has_record,
                          AnnotateWithLineNumber(reader, reader.ReadRecord()));
    if (!has_record || !IsBlankLine(reader.text())) return has_record;
  }
}

// Advances to a row that BuildIndex has found.
absl::Status ReadIndexedRow(CsvReader& reader) {
  ABSL_ASSIGN_OR_RETURN(const bool has_record, ReadNonBlankRecord(reader));
  return has_record ? absl::OkStatus() : absl::AbortedError("the file changed while it was read");
}

// Returns the format and the position of the header or, without a header, of the first row.
absl::StatusOr<std::pair<CsvBagFormat, CsvPosition>> FindFirstRecord(
    const RandomAccessReader& file) {
  CsvReader reader(file);
  std::vector<int64_t> skipped_line_numbers;
  while (skipped_line_numbers.size() < kMaxHeaderSearchLineCount) {
    ABSL_ASSIGN_OR_RETURN(const bool has_line, AnnotateWithLineNumber(reader, reader.ReadLine()));
    if (!has_line) break;
    if (IsBlankOrCommentLine(reader.text())) continue;
    ABSL_ASSIGN_OR_RETURN(const std::optional<CsvBagFormat> format,
                          AnnotateWithLineNumber(reader, DetectCsvBagFormat(reader.text())));
    // Only a header may follow a title, which could otherwise be a corrupt first row.
    if (format && (format->has_header() || skipped_line_numbers.empty()))
      return std::pair(*format, reader.position());
    skipped_line_numbers.push_back(reader.position().line_number);
  }
  if (skipped_line_numbers.empty()) return MakeInvalidArgumentError("the file is empty");
  return MakeInvalidArgumentError(
      "line ", skipped_line_numbers[0],
      " is neither the header 0,1,2,... or f0,f1,... nor a complete row of numbers; a .csv bag "
      "must be UTF-8 text");
}

// A row label is not a fractional number, so such a value belongs to a feature.
absl::Status ValidateAmbiguousColumns(std::span<const std::string_view> fields,
                                      const CsvBagFormat& format) {
  for (const int64_t column_index : format.ambiguous_columns) {
    if (float value = 0; column_index < std::ssize(fields) &&
                         ParseCsvNumber(fields[column_index], format.delimiter, value) &&
                         value != std::floor(value)) {
      return MakeInvalidArgumentError("column ", column_index + 1,
                                      " has fractional values but is not numbered; number it like "
                                      "the other features, or remove it");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<CsvBagIndex> BuildIndex(const RandomAccessReader& file) {
  ABSL_ASSIGN_OR_RETURN(const auto first_record, FindFirstRecord(file));
  const auto& [format, start] = first_record;
  CsvBagIndex index{.format = format};
  CsvReader reader(file, {.delimiter = format.delimiter}, start);
  if (format.has_header()) {
    ABSL_RETURN_IF_ERROR(ReadIndexedRow(reader));
  }
  // Without a header, pandas' index is recognised only by its values: 0, 1, 2, ...
  constexpr size_t kMinIndexedRowCount = 3;
  bool has_row_numbers = !format.has_header() && format.width() > 2;
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const bool has_record, ReadNonBlankRecord(reader));
    if (!has_record) break;
    if (format.width() >= kMinDistinctiveWidth && reader.text() == format.header) {
      return AnnotateWithLineNumber(
          reader, MakeInvalidArgumentError("repeats the header; a file must hold one bag"));
    }
    if (index.row_positions.empty()) {
      ABSL_RETURN_IF_ERROR(AnnotateStatus(absl::StrCat("line ", start.line_number),
                                          ValidateAmbiguousColumns(reader.SplitFields(), format)));
    }
    has_row_numbers =
        has_row_numbers && reader.SplitFields()[0] == absl::StrCat(index.row_positions.size());
    index.row_positions.push_back(reader.position());
  }
  if (has_row_numbers && index.row_positions.size() >= kMinIndexedRowCount)
    std::erase(index.format.feature_columns, 0);
  return index;
}

absl::Status ParseRow(std::span<const std::string_view> fields, const CsvBagFormat& format,
                      char* output) {
  constexpr size_t kMaxReportedFieldBytes = 40;
  const int64_t field_count = std::ssize(DropTrailingEmptyFields(fields));
  if (field_count > format.column_count ||
      (field_count < format.column_count &&
       field_count <= std::ranges::max(format.feature_columns))) {
    return MakeInvalidArgumentError("has ", field_count, " values; expected ", format.column_count,
                                    ", as in the first line");
  }
  for (const int64_t column_index : format.feature_columns) {
    const std::string_view field = fields[column_index];
    float value = 0;
    if (!ParseCsvNumber(field, format.delimiter, value))
      return MakeInvalidArgumentError("'", field.substr(0, kMaxReportedFieldBytes),
                                      "' is not a number");
    std::memcpy(output, &value, sizeof(value));
    output += sizeof(value);
  }
  return absl::OkStatus();
}

absl::Status ParseRows(const RandomAccessReader& file, const CsvBagIndex& index,
                       int64_t first_row_index, int64_t row_count, char* output) {
  const std::span positions = std::span(index.row_positions).subspan(first_row_index);
  // The slice stops the reader from reading ahead past the requested rows.
  ABSL_ASSIGN_OR_RETURN(
      const RandomAccessReader input,
      file.Slice(0, row_count < std::ssize(positions) ? positions[row_count].offset : file.size()));
  CsvReader reader(input, {.delimiter = index.format.delimiter}, positions[0]);
  for (int64_t i = 0; i < row_count; ++i, output += index.format.width() * sizeof(float)) {
    ABSL_RETURN_IF_ERROR(ReadIndexedRow(reader));
    ABSL_RETURN_IF_ERROR(
        AnnotateWithLineNumber(reader, ParseRow(reader.SplitFields(), index.format, output)));
  }
  return absl::OkStatus();
}

// Returns the current record's fields as written in the file, including any quotes.
std::vector<std::string_view> SplitRawFields(CsvReader& reader, char delimiter) {
  std::vector<std::string_view> raw_fields;
  std::string_view text = reader.text();
  for (const std::string_view field : reader.SplitFields()) {
    size_t end_index = text.find(delimiter);
    for (auto count = std::ranges::count(field, delimiter); count > 0; --count)
      end_index = text.find(delimiter, end_index + 1);
    raw_fields.push_back(text.substr(0, end_index));
    text.remove_prefix(std::min(raw_fields.back().size() + 1, text.size()));
  }
  return raw_fields;
}

// DSMIL's format.
CsvBagFormat CreateDefaultFormat(int64_t width) {
  CsvBagFormat format{.column_count = width};
  format.feature_columns = std::views::iota(int64_t{0}, width) | std::ranges::to<std::vector>();
  format.header = absl::StrJoin(format.feature_columns, ",");
  return format;
}

}  // namespace

bool IsCsvBag(const Path& path) {
  constexpr int64_t kMaxLabelColumnCount = 16;
  // Unreadable, UTF-16 and malformed bags count as bags, so that ReadBag reports the error.
  absl::StatusOr<std::string> prefix = ReadFile(path, 0, CsvOptions().max_record_bytes);
  if (!prefix.ok()) return true;
  std::erase_if(*prefix, [](char c) { return c == '\0' || !absl::ascii_isascii(c); });
  std::vector<std::string_view> lines;
  for (const std::string_view line : absl::StrSplit(*prefix, absl::ByAnyChar("\r\n"))) {
    if (!IsBlankOrCommentLine(line)) lines.push_back(line);
    if (lines.size() == kMaxHeaderSearchLineCount) break;
  }
  if (!lines.empty() && IsMostlyNumericLine(lines[0])) return true;
  for (size_t index = 0; index < lines.size(); ++index) {
    const std::optional<CsvBagFormat> format =
        DetectCsvBagFormat(lines[index]).value_or(std::nullopt);
    if (!format || !format->has_header() || (index > 0 && format->width() < kMinDistinctiveWidth))
      continue;
    // A table with one row for each slide may have numbered columns too.
    static const RE2 table_column_pattern("(?i)slide|case|patient|label");
    if (format->column_count > format->width() &&
        RE2::PartialMatch(format->header, table_column_pattern))
      return false;
    // A narrow table with numbered columns, such as fold_0,fold_1, differs from a bag in its rows.
    if (format->width() > kMaxLabelColumnCount ||
        (index + 1 < lines.size() && IsMostlyNumericLine(lines[index + 1])))
      return true;
  }
  return false;
}

absl::StatusOr<StoredArray> ParseCsvBag(const RandomAccessReader& file) {
  ABSL_ASSIGN_OR_RETURN(CsvBagIndex index, BuildIndex(file));
  StoredArray array{.shape = {std::ssize(index.row_positions), index.format.width()}};
  array.bytes = RandomAccessReader::FromRows(
      array.shape[0], array.row_bytes(),
      [file, index = std::move(index)](int64_t first_row_index, int64_t row_count, char* output) {
        return ParseRows(file, index, first_row_index, row_count, output);
      });
  return array;
}

absl::Status WriteCsvBag(const StoredArray& array, const Path& source_path, const Path& path) {
  CsvBagFormat format = CreateDefaultFormat(array.width());
  std::optional<CsvReader> source_reader;  // Set if the source has other columns to copy.
  if (!source_path.empty()) {
    ABSL_ASSIGN_OR_RETURN(const RandomAccessReader source,
                          RandomAccessReader::FromFile(source_path));
    ABSL_ASSIGN_OR_RETURN(const CsvBagIndex index, BuildIndex(source));
    format = index.format;
    if (std::ssize(index.row_positions) != array.row_count() || format.width() != array.width())
      return MakeInvalidArgumentError(source_path.string(), " has another shape than the features");
    if (format.column_count > format.width() && !index.row_positions.empty())
      source_reader.emplace(source, CsvOptions{.delimiter = format.delimiter},
                            index.row_positions[0]);
  }
  std::ofstream file(path, std::ios::binary);
  if (format.has_header()) file << format.header << '\n';
  std::vector<std::array<char, 32>> digits(format.width());  // Backs the fields of the features.
  std::vector<std::string_view> fields;
  for (int64_t row_index = 0; row_index < array.row_count() && file; ++row_index) {
    if (source_reader) {
      ABSL_RETURN_IF_ERROR(ReadIndexedRow(*source_reader));
      fields = SplitRawFields(*source_reader, format.delimiter);
    }
    fields.resize(format.column_count);
    ABSL_ASSIGN_OR_RETURN(const std::string row, array.ReadRows(row_index, 1));
    const std::vector<float> values = ToFloats(array.dtype, row);
    for (auto [value, column_index, buffer] :
         std::views::zip(values, format.feature_columns, digits)) {
      fields[column_index] = {buffer.data(),
                              std::to_chars(buffer.begin(), buffer.end(), value).ptr};
    }
    file << absl::StrJoin(fields, std::string_view(&format.delimiter, 1)) << '\n';
  }
  file.close();
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot be written");
}

}  // namespace slideaug
