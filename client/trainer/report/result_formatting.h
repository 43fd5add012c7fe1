#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "client/trainer/cohort/cohort.h"
#include "client/trainer/stats/comparison.h"

// Text formatting shared by the terminal output and the HTML report.

namespace slideaug::trainer {

// Example: "72 files (a: 36, b: 36) of 36 patients, in 3 folds".
std::string FormatCohortSummary(const Cohort& cohort);

// Example: "test, with 25% of the labels".
std::string FormatComparisonTitle(const Comparison& comparison);

// For the page. Example: "Test set, scored by tile, with 25% of the training labels".
std::string FormatSectionTitle(const Comparison& comparison);

// Returns the only condition under which the score of a group of patients is undefined.
std::string_view GetUndefinedScoreReason(const Comparison& comparison);

// Returns "AUC" or "C-index".
std::string_view GetScoreName(const Comparison& comparison);

// The names are the values of the `verdict` column of summary.csv and must not change.
std::string_view GetVerdictName(Verdict verdict);

// A Verdict with its direction.
enum class PageVerdict : uint8_t {
  kBetter,
  kWorse,
  kPossiblyBetter,
  kPossiblyWorse,
  kNoClearDifference,
  kTooFewRuns,
};
PageVerdict GetPageVerdict(const ScoreDifference& difference);

struct PageVerdictStyle {
  std::string_view label;
  std::string_view css_class;
};
PageVerdictStyle GetPageVerdictStyle(PageVerdict verdict);

// Example: "0.912".
std::string FormatMetricValue(double value);

// Example: "+1.2" for a gain of 0.012.
std::string FormatPoints(double gain);

// Example: "0.880 to 0.940". Empty if the interval is NaN.
std::string FormatInterval(const Interval& interval, std::string (*format_value)(double));

// Examples: "0.042", "<0.001" and, for NaN, "undefined".
std::string FormatPValue(double p_value);

// Example: "0.912 (0.880 to 0.940)".
std::string FormatEstimate(const Estimate& estimate);

// Example: "+1.2 (-0.3 to +2.6)".
std::string FormatPercentagePoints(const Estimate& estimate);

// States which methods differ significantly from the baseline. Empty if there is only one method.
std::string FormatConclusion(const Comparison& comparison);

}  // namespace slideaug::trainer
