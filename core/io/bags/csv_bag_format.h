#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

// The syntax of the lines of a CSV bag.

namespace slideaug {

// In a narrower file, a row of small integers is too likely to be data to be taken for a header.
inline constexpr int64_t kMinDistinctiveWidth = 4;

struct CsvBagFormat {
  char delimiter = ',';
  std::string header;  // The line as written, or empty.
  int64_t column_count = 0;
  // The column of each feature. Any other columns, such as row labels, are only copied.
  std::vector<int64_t> feature_columns;
  // Columns that may be features with a lost name: the first of "NAME,1,2" or the last of "0,1,".
  std::vector<int64_t> ambiguous_columns;

  bool has_header() const { return !header.empty(); }
  int64_t width() const { return std::ssize(feature_columns); }
};

// Returns nullopt unless `line` is a header or a row of at least two numbers. A header numbers most
// of its columns, in any order, from 0 or 1 and with any common prefix. Fails if it lacks a number.
absl::StatusOr<std::optional<CsvBagFormat>> DetectCsvBagFormat(std::string_view line);

// Returns whether `line` has at least two numbers, and more numbers than other non-empty fields.
bool IsMostlyNumericLine(std::string_view line);

bool IsBlankLine(std::string_view line);
// Comments are NumPy's "# ..." and Excel's "sep=;". They may only precede the header and the rows.
bool IsBlankOrCommentLine(std::string_view line);

std::span<const std::string_view> DropTrailingEmptyFields(std::span<const std::string_view> fields);

// Accepts a decimal comma unless `delimiter` is the comma.
bool ParseCsvNumber(std::string_view field, char delimiter, float& value);

}  // namespace slideaug
