#pragma once

#include <array>
#include <span>
#include <vector>

#include "client/trainer/stats/bootstrap.h"

// Descriptive results of each run and of each site. They have intervals but no tests.

namespace slideaug::trainer {

// With fewer patients, events, or patients in each of two classes, a bootstrap interval is far too
// narrow.
inline constexpr int kMinIntervalPatientCount = 5;

// The site index of the patients who have no site, or several.
inline constexpr int kNoSingleSite = -1;

// An undefined value is NaN. So is an interval that has zero width or too few patients.
struct MetricResult {
  Estimate metric;
  Estimate gain;  // NaN for the baseline.
};

// All methods on a subset of the test predictions.
struct SubsetResult {
  int patient_count = 0;
  int case_count = 0;
  std::vector<int> class_patient_counts;  // Empty for survival.
  int event_count = 0;
  std::vector<std::array<MetricResult, kMetrics.size()>> methods;
};

struct SiteResult {
  int site_index = 0;
  SubsetResult result;
};

// The next two functions take the argument of the Bootstrap constructor.

// Returns one result for each run of the baseline.
std::vector<SubsetResult> SummarizeRuns(std::span<const RunGroup> runs_by_method);

// Returns one result for each site that has test patients, in descending order of their number. A
// site's predictions are pooled over the folds of each repeat, because a single fold may have too
// few of them to define a score.
std::vector<SiteResult> SummarizeSites(std::span<const RunGroup> runs_by_method,
                                       std::span<const int> site_indices_by_patient);

}  // namespace slideaug::trainer
