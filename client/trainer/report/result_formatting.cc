#include "client/trainer/report/result_formatting.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace slideaug::trainer {

std::string FormatCohortSummary(const Cohort& cohort) {
  const std::string folds =
      absl::StrCat(", in ", cohort.folds.size(), cohort.folds.size() == 1 ? " fold" : " folds");
  if (cohort.is_survival) {
    std::set<int> event_patients;
    for (const Sample& sample : cohort.samples) {
      if (sample.outcome.has_event) event_patients.insert(sample.patient_index);
    }
    return absl::StrCat(cohort.samples.size(), " files of ", cohort.patients.size(), " patients (",
                        event_patients.size(), " with an event, ",
                        cohort.patients.size() - event_patients.size(), " censored)", folds);
  }
  std::vector<std::string> class_counts;
  class_counts.reserve(cohort.classes.size());
  for (const auto& [label, class_name] : std::views::enumerate(cohort.classes)) {
    class_counts.push_back(
        absl::StrCat(class_name, ": ", std::ranges::count(cohort.samples, label, &Sample::label)));
  }
  return absl::StrCat(cohort.samples.size(), " files (", absl::StrJoin(class_counts, ", "), ") of ",
                      cohort.patients.size(), " patients", folds);
}

std::string FormatComparisonTitle(const Comparison& comparison) {
  return absl::StrCat(comparison.test_set, ", with ", 100 * comparison.label_fraction,
                      "% of the labels");
}

std::string FormatSectionTitle(const Comparison& comparison) {
  const std::string test_set =
      absl::StrReplaceAll(comparison.test_set, {{"test", "Test set"},
                                                {"val", "Validation set"},
                                                {"shifted", "Shifted test set"},
                                                {"stylised", "Stylised test set"},
                                                {", by", ", scored by"}});
  return absl::StrCat(test_set, ", with ", 100 * comparison.label_fraction,
                      "% of the training labels");
}

std::string_view GetUndefinedScoreReason(const Comparison& comparison) {
  return comparison.is_survival ? "no comparable pair of patients" : "only one class";
}

std::string_view GetScoreName(const Comparison& comparison) {
  return comparison.is_survival ? "C-index" : "AUC";
}

std::string_view GetVerdictName(Verdict verdict) {
  switch (verdict) {
    case Verdict::kBetter: return "better";
    case Verdict::kWorse: return "worse";
    case Verdict::kUnconfirmed: return "unconfirmed";
    case Verdict::kNotSignificant: return "within the noise";
    case Verdict::kTooFewRuns: return "too few runs to tell";
  }
  std::unreachable();
}

PageVerdict GetPageVerdict(const ScoreDifference& difference) {
  switch (difference.ComputeVerdict()) {
    case Verdict::kBetter: return PageVerdict::kBetter;
    case Verdict::kWorse: return PageVerdict::kWorse;
    case Verdict::kUnconfirmed:
      return difference.mean.interval.low > 0 ? PageVerdict::kPossiblyBetter
                                              : PageVerdict::kPossiblyWorse;
    case Verdict::kNotSignificant: return PageVerdict::kNoClearDifference;
    case Verdict::kTooFewRuns: return PageVerdict::kTooFewRuns;
  }
  std::unreachable();
}

PageVerdictStyle GetPageVerdictStyle(PageVerdict verdict) {
  switch (verdict) {
    case PageVerdict::kBetter: return {"Better", "better"};
    case PageVerdict::kWorse: return {"Worse", "worse"};
    case PageVerdict::kPossiblyBetter: return {"Possibly better", "possibly-better"};
    case PageVerdict::kPossiblyWorse: return {"Possibly worse", "possibly-worse"};
    case PageVerdict::kNoClearDifference: return {"No clear difference", "neutral"};
    case PageVerdict::kTooFewRuns: return {"Too few runs to tell", "neutral"};
  }
  std::unreachable();
}

std::string FormatMetricValue(double value) { return absl::StrFormat("%.3f", value); }

std::string FormatPoints(double gain) {
  return absl::StrFormat("%+.1f", std::abs(gain) < kRoundingTolerance ? 0 : 100 * gain);
}

std::string FormatInterval(const Interval& interval, std::string (*format_value)(double)) {
  if (std::isnan(interval.low)) return "";
  return absl::StrCat(format_value(interval.low), " to ", format_value(interval.high));
}

std::string FormatPValue(double p_value) {
  if (std::isnan(p_value)) return "undefined";
  return p_value < 0.001 ? "<0.001" : absl::StrFormat("%.3f", p_value);
}

std::string FormatEstimate(const Estimate& estimate) {
  return absl::StrCat(FormatMetricValue(estimate.value), " (",
                      FormatInterval(estimate.interval, FormatMetricValue), ")");
}

std::string FormatPercentagePoints(const Estimate& estimate) {
  return absl::StrCat(FormatPoints(estimate.value), " (",
                      FormatInterval(estimate.interval, FormatPoints), ")");
}

std::string FormatConclusion(const Comparison& comparison) {
  using enum Verdict;
  std::map<Verdict, std::vector<std::string>> methods_by_verdict;
  for (const MethodSummary& summary : comparison.methods | std::views::drop(1)) {
    methods_by_verdict[summary.difference->ComputeVerdict()].push_back(
        absl::StrFormat("%s (%+.1f %s points)", summary.method,
                        100 * summary.difference->mean.value, GetScoreName(comparison)));
  }
  if (methods_by_verdict.empty()) return "";
  if (methods_by_verdict.contains(kTooFewRuns))
    return "Significance cannot be tested with one run per method; increase --repeats.";
  const auto join_methods = [&](Verdict verdict) {
    return absl::StrJoin(methods_by_verdict.at(verdict), ", ");
  };
  const std::string baseline = absl::StrCat("the baseline (", comparison.methods[0].method, ")");
  std::string conclusion =
      methods_by_verdict.contains(kBetter)
          ? absl::StrCat("Significantly better than ", baseline, ": ", join_methods(kBetter), ".")
          : absl::StrCat("No method is significantly better than ", baseline, ".");
  if (methods_by_verdict.contains(kWorse))
    absl::StrAppend(&conclusion, " Significantly worse: ", join_methods(kWorse), ".");
  if (methods_by_verdict.contains(kUnconfirmed)) {
    absl::StrAppend(&conclusion, " For ", join_methods(kUnconfirmed),
                    ", the confidence interval excludes zero but the significance tests do not "
                    "confirm the difference; consider increasing --repeats.");
  }
  return conclusion;
}

}  // namespace slideaug::trainer
