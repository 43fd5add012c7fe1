#include "core/io/bags/csv_bag_format.h"

#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "core/io/csv/csv_reader.h"

namespace slideaug {
namespace {

char DetectDelimiter(std::string_view line) {
  // A comma may be a decimal separator, and a space may be padding. numpy.savetxt writes spaces.
  for (const char delimiter : {';', '\t', '|', ','}) {
    if (line.contains(delimiter)) return delimiter;
  }
  return ' ';
}

// Returns no fields if `line` has malformed quotes.
std::vector<std::string> SplitLine(std::string_view line, char delimiter) {
  CsvReader reader(RandomAccessReader(std::string(line)), {.delimiter = delimiter});
  if (!reader.ReadRecord().value_or(false)) return {};
  const std::span fields = DropTrailingEmptyFields(reader.SplitFields());
  return {fields.begin(), fields.end()};
}

struct NumberedColumn {
  float number = 0;
  int64_t index = 0;
};

// Returns the most frequent prefix that is followed by a number, and its columns. The prefix is
// empty for plain numbers.
std::pair<std::string, std::vector<NumberedColumn>> FindNumberedColumns(
    std::span<const std::string> fields, char delimiter) {
  static const RE2 name_pattern(R"((\pL.*?)(\d+))");
  std::map<std::string, std::vector<NumberedColumn>> columns_by_prefix = {{"", {}}};
  for (const auto [index, field] : std::views::enumerate(fields)) {
    std::string prefix;
    if (float number = 0; ParseCsvNumber(field, delimiter, number) ||
                          RE2::FullMatch(field, name_pattern, &prefix, &number))
      columns_by_prefix[prefix].push_back({number, index});
  }
  return *std::ranges::max_element(columns_by_prefix, {},
                                   [](const auto& entry) { return entry.second.size(); });
}

// Returns the column indices in order of their numbers, or no indices unless those are consecutive
// from `first_number`.
std::vector<int64_t> SortByNumber(std::span<const NumberedColumn> columns, int first_number) {
  std::vector<int64_t> indices(columns.size(), -1);
  for (const auto [number, index] : columns) {
    const float rank = number - static_cast<float>(first_number);
    if (rank < 0 || rank >= static_cast<float>(columns.size()) || rank != std::floor(rank))
      return {};
    indices[static_cast<size_t>(rank)] = index;
  }
  return std::ranges::contains(indices, -1) ? std::vector<int64_t>() : indices;
}

// Such a line must not be read as the features of a tile.
bool ResemblesHeader(std::span<const NumberedColumn> columns) {
  const int64_t width = std::ssize(columns);
  int64_t match_count = 0;
  std::set<float> plausible_numbers;
  for (const auto [number, index] : columns) {
    if (number > std::floor(number)) return false;
    if (number == static_cast<float>(index)) ++match_count;
    if (number >= 0 && number < static_cast<float>(2 * width)) plausible_numbers.insert(number);
  }
  return 2 * match_count > width || std::ssize(plausible_numbers) == width;
}

}  // namespace

absl::StatusOr<std::optional<CsvBagFormat>> DetectCsvBagFormat(std::string_view line) {
  // More columns than this are probably features with other names, which must not be dropped.
  constexpr int64_t kMaxOtherColumnCount = 8;
  CsvBagFormat format{.delimiter = DetectDelimiter(line)};
  const std::vector<std::string> fields = SplitLine(line, format.delimiter);
  format.column_count = std::ssize(fields);
  const auto [prefix, columns] = FindNumberedColumns(fields, format.delimiter);
  const int64_t width = std::ssize(columns);
  const int64_t other_column_count = format.column_count - width;
  if (width < 2 || other_column_count > std::min(width - 1, kMaxOtherColumnCount))
    return std::nullopt;

  const bool is_all_numbers = prefix.empty() && other_column_count == 0;
  const bool has_only_index_column = other_column_count == 1 && fields[0].empty();
  for (const int first_number : {0, 1}) {
    format.feature_columns = SortByNumber(columns, first_number);
    if (format.feature_columns.empty()) continue;
    const bool is_pandas_default = first_number == 0 &&
                                   std::ranges::is_sorted(format.feature_columns) &&
                                   (is_all_numbers || has_only_index_column);
    if (prefix.empty() && width < kMinDistinctiveWidth && !is_pandas_default) break;
    format.header = line;
    if (first_number == 1 && format.feature_columns[0] == 1) format.ambiguous_columns.push_back(0);
    if (line.ends_with(format.delimiter)) format.ambiguous_columns.push_back(format.column_count++);
    return format;
  }
  if (width >= kMinDistinctiveWidth && ResemblesHeader(columns)) {
    return MakeInvalidArgumentError(
        "the header's column numbers are not consecutive; restore the missing columns or names");
  }
  if (!is_all_numbers) return std::nullopt;
  format.feature_columns = std::views::iota(int64_t{0}, width) | std::ranges::to<std::vector>();
  return format;
}

bool IsMostlyNumericLine(std::string_view line) {
  const char delimiter = DetectDelimiter(line);
  int64_t number_count = 0;
  int64_t text_count = 0;
  for (const std::string& field : SplitLine(line, delimiter)) {
    float value = 0;
    if (!field.empty()) ++(ParseCsvNumber(field, delimiter, value) ? number_count : text_count);
  }
  return number_count >= 2 && number_count > text_count;
}

bool IsBlankLine(std::string_view line) {
  return line.find_first_not_of(" \t\r\n\",;") == std::string_view::npos;
}

bool IsBlankOrCommentLine(std::string_view line) {
  // A spreadsheet's error value, such as #N/A, has no space.
  return IsBlankLine(line) || line.starts_with("# ") || line.starts_with("sep=");
}

std::span<const std::string_view> DropTrailingEmptyFields(
    std::span<const std::string_view> fields) {
  while (!fields.empty() && fields.back().empty()) fields = fields.first(fields.size() - 1);
  return fields;
}

bool ParseCsvNumber(std::string_view field, char delimiter, float& value) {
  return absl::SimpleAtof(field, &value) ||
         (delimiter != ',' && absl::SimpleAtof(absl::StrReplaceAll(field, {{",", "."}}), &value));
}

}  // namespace slideaug
