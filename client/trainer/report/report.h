#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/trainer/cohort/cohort.h"
#include "client/trainer/report/study_description.h"
#include "client/trainer/stats/comparison.h"
#include "core/base/files.h"
#include "core/base/output_writer.h"
#include "core/base/status.h"

namespace slideaug::trainer {

struct PlotSeries {
  std::string name;
  std::vector<std::array<double, 2>> points;  // (x, y)
};

// A test set named with this prefix followed by a cutoff radius belongs to the low-pass sweep,
// which the report shows as one plot instead of one section per test set.
inline constexpr std::string_view kLowPassPrefix = "low-pass ";

// The page is first, because it records the digest that identifies all of the files.
inline constexpr auto kReportFileNames =
    std::to_array<std::string_view>({"report.html", "runs.csv", "predictions.csv", "summary.csv",
                                     "site_results.csv", "hardest_cases.csv"});

struct Report {
  const Cohort& cohort;
  StudyDescription description;
  std::vector<RunResult> results;
  std::vector<PlotSeries> feature_projections;  // If not empty, the first is the original features.
};

// Prints the cohort's notes and size to standard output, and its skipped files to standard error.
void PrintCohort(const Cohort& cohort);

// Compares the methods, writes kReportFileNames to `output_directory`, and prints the comparisons
// to standard output.
absl::Status WriteReport(const Report& report, const OutputWriter& writer,
                         const OutputOrigin& origin, const Path& output_directory);

// Returns the `command_digest` of the report in `output_directory`, "" if the report records none,
// or nullopt if there is no report.
std::optional<std::string> ReadReportDigest(const Path& output_directory);

// Returns the CSV column name for the probability of each class.
std::vector<std::string> GetProbabilityColumnNames(std::span<const std::string> classes);

}  // namespace slideaug::trainer
