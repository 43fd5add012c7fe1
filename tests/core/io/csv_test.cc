#include <algorithm>
#include <random>

#include "absl/strings/str_replace.h"
#include "core/io/bags/csv_bag.h"
#include "core/io/csv/csv_reader.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

using testing::ElementsAre;

struct Record {
  int64_t line_number = 0;
  std::vector<std::string> fields;

  bool operator==(const Record&) const = default;
};

void PrintTo(const Record& record, std::ostream* stream) {
  *stream << "line " << record.line_number << ": " << testing::PrintToString(record.fields);
}

absl::StatusOr<std::vector<Record>> ReadAllRecords(std::string text, CsvOptions options = {}) {
  CsvReader reader(RandomAccessReader(std::move(text)), options);
  std::vector<Record> records;
  while (true) {
    const absl::StatusOr<bool> has_record = reader.ReadRecord();
    const int64_t line_number = reader.position().line_number;
    if (!has_record.ok())
      return AnnotateStatus(absl::StrCat("line ", line_number), has_record.status());
    if (!*has_record) return records;
    const std::span fields = reader.SplitFields();
    records.push_back({line_number, {fields.begin(), fields.end()}});
  }
}

absl::StatusOr<Array> LoadCsvBag(std::string text) {
  ABSL_ASSIGN_OR_RETURN(const StoredArray array, ParseCsvBag(RandomAccessReader(std::move(text))));
  return array.Load();
}

TEST(CsvReaderTest, AcceptsMixedLineEndingsAndRaggedRecords) {
  EXPECT_THAT(RequireOk(ReadAllRecords("a,b\r\nc\r\n\nd,\re")),
              ElementsAre(Record{1, {"a", "b"}}, Record{2, {"c"}}, Record{3, {""}},
                          Record{4, {"d", ""}}, Record{5, {"e"}}));
}

TEST(CsvReaderTest, SkipsByteOrderMarkBeforeQuotedField) {
  EXPECT_THAT(RequireOk(ReadAllRecords("\xEF\xBB\xBF\"a,b\"")), ElementsAre(Record{1, {"a,b"}}));
  EXPECT_THAT(RequireOk(ReadAllRecords("\xEF\xBB\xBF")), testing::IsEmpty());
}

TEST(CsvReaderTest, StripsPaddingOnlyOutsideQuotes) {
  EXPECT_THAT(RequireOk(ReadAllRecords(" a b , \" c\"\t,5\" disk\n")),
              ElementsAre(Record{1, {"a b", " c", "5\" disk"}}));
  EXPECT_THAT(RequireOk(ReadAllRecords("\t \"a\"\t\tb", {.delimiter = '\t'})),
              ElementsAre(Record{1, {"", "a", "", "b"}}));
}

TEST(CsvReaderTest, RejectsMalformedQuotesWithLineNumber) {
  EXPECT_THAT(ReadAllRecords("\"a\nb\"\nc,\"d\ne\n").status(),
              HasInvalidArgumentError("line 3: a quotation mark is not closed"));
  EXPECT_THAT(ReadAllRecords("\"a\"\"").status(),
              HasInvalidArgumentError("line 1: a quotation mark is not closed"));
  EXPECT_THAT(ReadAllRecords("a\n\"b\"c\n").status(),
              HasInvalidArgumentError("line 2: unexpected text after a closing quotation mark"));
  EXPECT_THAT(ReadAllRecords("a,\"b\nc,\"d\"\n").status(),
              HasInvalidArgumentError("line 1: unexpected text after a closing quotation mark"));
}

TEST(CsvReaderTest, EnforcesRecordSizeLimit) {
  EXPECT_THAT(ReadAllRecords("abcd\r\nabcde\r\n", {.max_record_bytes = 4}).status(),
              HasInvalidArgumentError("line 2: a record must be at most 4 bytes"));
}

TEST(CsvReaderTest, StopsReadingAtRecordSizeLimit) {
  // A terabyte of input that starts with an unclosed quote.
  int64_t total_bytes_read = 0;
  CsvReader reader(RandomAccessReader(int64_t{1} << 40, [&](int64_t offset,
                                                            std::span<char> output) {
    std::ranges::fill(output, '\n');
    if (offset == 0) output[0] = '"';
    total_bytes_read += std::ssize(output);
    return total_bytes_read < 4 << 20 ? absl::OkStatus() : absl::InternalError("unbounded read");
  }));
  EXPECT_THAT(reader.ReadRecord().status(),
              HasInvalidArgumentError("a quotation mark is not closed"));
}

// The shifts move each byte of a record across the end of the reader's first buffer.
TEST(CsvReaderTest, ParsesRecordsAcrossBufferBoundary) {
  constexpr size_t kBufferBytes = 128 << 10;
  for (size_t shift = 0; shift < 20; ++shift) {
    const std::string long_field(kBufferBytes - shift, 'x');
    EXPECT_TRUE(RequireOk(ReadAllRecords(long_field + "\r\n\"a\"\"\r\nb\" ,c\r\nd")) ==
                (std::vector<Record>{{1, {long_field}}, {2, {"a\"\r\nb", "c"}}, {4, {"d"}}}))
        << shift;
  }
}

TEST(CsvReaderTest, RoundTripsRandomRecords) {
  constexpr std::array<std::string_view, 10> kTokens = {"a", "1.5", "\xC3\xA9", " ",  "\t",
                                                        ",", ";",   "\"",       "\n", "\r\n"};
  constexpr std::array<std::string_view, 3> kLineEndings = {"\n", "\r\n", "\r"};
  std::mt19937 generator(0);
  for (const char delimiter : {',', ';', '\t'}) {
    for (const std::string_view line_ending : kLineEndings) {
      std::string text;
      std::vector<Record> expected;
      for (int64_t line_number = 1; text.size() < 300'000; ++line_number) {
        Record& record =
            expected.emplace_back(line_number, std::vector<std::string>(1 + generator() % 6));
        for (std::string& field : record.fields) {
          for (size_t token_count = generator() % 5; token_count > 0; --token_count)
            field += kTokens[generator() % kTokens.size()];
          line_number += std::ranges::count(field, '\n');
          const bool needs_quotes =
              field.find_first_of(" \t\n\"") != std::string::npos || field.contains(delimiter);
          text += needs_quotes || generator() % 4 == 0
                      ? absl::StrCat("\"", absl::StrReplaceAll(field, {{"\"", "\"\""}}), "\"")
                      : field;
          text += delimiter;
        }
        text.pop_back();
        text += line_ending;
      }
      const std::vector<Record> actual = RequireOk(ReadAllRecords(text, {.delimiter = delimiter}));
      ASSERT_EQ(actual.size(), expected.size());
      for (size_t index = 0; index < actual.size(); ++index)
        ASSERT_EQ(actual[index], expected[index]);
    }
  }
}

TEST(CsvBagTest, SkipsTitleAndBlankRows) {
  EXPECT_EQ(
      RequireOk(LoadCsvBag("\"Slide 1\" features\n\"unclosed\n\n0;1;\n\"1,5\";2;\n;;\n3; 4\n")),
      FloatArray({2, 2}, std::array{1.5F, 2.F, 3.F, 4.F}));
}

TEST(CsvBagTest, ReadsEachRowIndependently) {
  const StoredArray array =
      RequireOk(ParseCsvBag(RandomAccessReader("0,1\n5,6\n\n7,x\r\n\r\n8,9")));
  EXPECT_THAT(ToFloats(array.dtype, RequireOk(array.ReadRows(2, 1))), ElementsAre(8, 9));
  EXPECT_THAT(ToFloats(array.dtype, RequireOk(array.ReadRows(0, 1))), ElementsAre(5, 6));
  EXPECT_THAT(array.ReadRows(1, 1).status(),
              HasInvalidArgumentError("line 4: 'x' is not a number"));
}

TEST(CsvBagTest, RejectsUnclosedQuote) {
  EXPECT_THAT(LoadCsvBag("0,1\n1,2\n\"3,4\n5,6\n").status(),
              HasInvalidArgumentError("line 3: a quotation mark is not closed"));
}

TEST(CsvBagTest, PreservesRowLabels) {
  const Path directory = CreateTempDirectory();
  const std::string text = ",0,1\n\"a,\"\"b\"\"\nc\",1.5,2\n\"7\",3,4\n";
  RequireOk(WriteFile(directory / "input.csv", {text}));
  RequireOk(WriteCsvBag(RequireOk(ParseCsvBag(RandomAccessReader(text))), directory / "input.csv",
                        directory / "output.csv"));
  EXPECT_EQ(RequireOk(ReadFile(directory / "output.csv")), text);
}

}  // namespace
}  // namespace slideaug
