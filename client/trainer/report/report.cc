#include "client/trainer/report/report.h"

#include <re2/re2.h>

#include <algorithm>
#include <iostream>
#include <ranges>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/trainer/report/csv_tables.h"
#include "client/trainer/report/page.h"
#include "client/trainer/report/result_formatting.h"
#include "client/trainer/report/section.h"
#include "core/io/tables/csv_writer.h"

namespace slideaug::trainer {

namespace {

// Returns nullopt if `output_directory` has no report. A field that the page lacks is empty.
std::optional<PageStamp> ReadPageStamp(const Path& output_directory) {
  constexpr int64_t kHeadBytes = 1024;
  static const RE2 digest_pattern(R"re(<meta name="slideaug-command" content="(\w+)">)re");
  static const RE2 date_pattern(R"re(<meta name="date" content="([\d-]+)">)re");
  const std::string head =
      ReadFile(output_directory / kReportFileNames[0], 0, kHeadBytes).value_or("");
  if (!head.contains("<title>slideaug report</title>")) return std::nullopt;
  PageStamp stamp;
  RE2::PartialMatch(head, digest_pattern, &stamp.command_digest);
  RE2::PartialMatch(head, date_pattern, &stamp.date);
  return stamp;
}

// A study keeps the date of its first report, so that the same command gives the same page.
PageStamp CreatePageStamp(const Path& output_directory, const std::string& command_digest) {
  PageStamp stored = ReadPageStamp(output_directory).value_or(PageStamp());
  if (stored.command_digest == command_digest && !stored.date.empty()) return stored;
  return {command_digest, absl::FormatTime("%Y-%m-%d", absl::Now(), absl::UTCTimeZone())};
}

void PrintComparison(const Comparison& comparison) {
  constexpr std::string_view kMethodHeading = "method";
  int method_column_width = kMethodHeading.size();
  for (const MethodSummary& summary : comparison.methods)
    method_column_width = std::max<int>(method_column_width, summary.method.size());
  const bool has_multiple_methods = comparison.methods.size() > 1;
  std::cout << absl::StrFormat("\n%s: %d test patients, %d runs per method\n%-*s  %-22s%s",
                               FormatComparisonTitle(comparison), comparison.test_patient_count,
                               comparison.run_count, method_column_width, kMethodHeading,
                               comparison.is_survival ? "C-index (95% CI)" : "macro AUC (95% CI)",
                               comparison.is_survival ? "" : "  accuracy");
  if (has_multiple_methods)
    std::cout << "  gain in " << GetScoreName(comparison) << " points (95% CI)";
  std::cout << '\n';
  for (const MethodSummary& summary : comparison.methods) {
    std::cout << absl::StrFormat("%-*s  %s", method_column_width, summary.method,
                                 FormatEstimate(summary.score));
    if (!comparison.is_survival) std::cout << absl::StrFormat("  %.3f", summary.accuracy.value);
    if (summary.difference) {
      std::cout << (comparison.is_survival ? "  " : "     ")
                << FormatPercentagePoints(summary.difference->mean) << ", "
                << GetVerdictName(summary.difference->ComputeVerdict());
    }
    std::cout << '\n';
  }
  if (has_multiple_methods) std::cout << FormatConclusion(comparison) << '\n';
}

}  // namespace

std::vector<std::string> GetProbabilityColumnNames(std::span<const std::string> classes) {
  std::vector<std::string> column_names;
  for (const std::string& class_name : classes) column_names.push_back("p_" + class_name);
  return column_names;
}

void PrintCohort(const Cohort& cohort) {
  std::cerr << cohort.skipped_files;
  for (const CohortNote& note : cohort.notes)
    std::cout << "note: " << note.FormatWithNames() << '\n';
  std::cout << FormatCohortSummary(cohort) << '\n' << std::flush;
}

std::optional<std::string> ReadReportDigest(const Path& output_directory) {
  return ReadPageStamp(output_directory).transform([](const PageStamp& stamp) {
    return stamp.command_digest;
  });
}

absl::Status WriteReport(const Report& report, const OutputWriter& writer,
                         const OutputOrigin& origin, const Path& output_directory) {
  const std::vector<Comparison> comparisons = CompareMethods(report.results);
  const std::vector<Section> sections = CreateSections(report.cohort, comparisons);
  const PageStamp stamp = CreatePageStamp(output_directory, origin.command_digest);
  auto [runs_table, predictions_table] = FormatRunTables(report);
  const std::array<std::string, kReportFileNames.size()> contents = {
      RenderPage(report, comparisons, sections, stamp),
      std::move(runs_table),
      std::move(predictions_table),
      FormatSummaryTable(comparisons),
      FormatSiteTable(report.cohort, sections),
      FormatHardestCaseTable(report)};
  for (const auto& [file_name, text] : std::views::zip(kReportFileNames, contents)) {
    ABSL_RETURN_IF_ERROR(WriteTextFile(writer, output_directory / file_name, origin, text));
  }
  for (const Section& section : sections) PrintComparison(section.comparison);
  std::cout << "\nwrote " << (output_directory / kReportFileNames[0]).string() << '\n';
  return absl::OkStatus();
}

}  // namespace slideaug::trainer
