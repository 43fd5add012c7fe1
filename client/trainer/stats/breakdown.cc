#include "client/trainer/stats/breakdown.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <ranges>
#include <set>
#include <string_view>

namespace slideaug::trainer {

namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Returns a result without `methods`. A case that occurs in several runs counts once.
SubsetResult CountPatients(const RunGroup& runs) {
  std::set<std::string_view> ids;
  std::set<int> patients;
  std::set<int> event_patients;
  std::vector<std::set<int>> patients_by_class(runs[0]->predictions.class_count);
  for (const RunResult* run : runs) {
    const Predictions& predictions = run->predictions;
    ids.insert_range(predictions.ids);
    patients.insert_range(predictions.patient_indices);
    for (const auto [patient, label] :
         std::views::zip(predictions.patient_indices, predictions.labels))
      patients_by_class[label].insert(patient);
    for (const auto& [patient, outcome] :
         std::views::zip(predictions.patient_indices, predictions.outcomes)) {
      if (outcome.has_event) event_patients.insert(patient);
    }
  }
  SubsetResult result{.patient_count = static_cast<int>(patients.size()),
                      .case_count = static_cast<int>(ids.size()),
                      .event_count = static_cast<int>(event_patients.size())};
  for (const std::set<int>& class_patients : patients_by_class)
    result.class_patient_counts.push_back(static_cast<int>(class_patients.size()));
  return result;
}

bool HasEnoughPatients(const SubsetResult& result, Metric metric) {
  const auto is_enough = [](int count) { return count >= kMinIntervalPatientCount; };
  if (metric == kAccuracy) return is_enough(result.patient_count);
  return is_enough(result.event_count) ||
         std::ranges::count_if(result.class_patient_counts, is_enough) >= 2;
}

SubsetResult SummarizeSubset(std::span<const RunGroup> runs_by_method) {
  SubsetResult result = CountPatients(runs_by_method[0]);
  const Bootstrap bootstrap(runs_by_method);
  result.methods.resize(runs_by_method.size());
  for (auto [method_index, metric_results] : std::views::enumerate(result.methods)) {
    for (const Metric metric : kMetrics) {
      const auto drop_unreliable_interval = [&](Estimate estimate) {
        if (!HasEnoughPatients(result, metric) ||
            estimate.interval.high - estimate.interval.low < kRoundingTolerance)
          estimate.interval = {kNan, kNan};
        return estimate;
      };
      metric_results[metric] = {
          drop_unreliable_interval(bootstrap.EstimateMetric(method_index, metric)),
          method_index == 0
              ? Estimate{kNan, {kNan, kNan}}
              : drop_unreliable_interval(bootstrap.EstimateGain(method_index, metric))};
    }
  }
  return result;
}

void AppendCase(const Predictions& source, size_t case_index, Predictions& target) {
  target.class_count = source.class_count;
  target.ids.push_back(source.ids[case_index]);
  target.patient_indices.push_back(source.patient_indices[case_index]);
  if (source.IsSurvival()) {
    target.outcomes.push_back(source.outcomes[case_index]);
    target.risks.push_back(source.risks[case_index]);
  } else {
    target.labels.push_back(source.labels[case_index]);
    target.probabilities.append_range(source.GetProbabilities(case_index));
  }
}

}  // namespace

std::vector<SubsetResult> SummarizeRuns(std::span<const RunGroup> runs_by_method) {
  std::vector<SubsetResult> results;
  for (size_t run_index = 0; run_index < runs_by_method[0].size(); ++run_index) {
    std::vector<RunGroup> single_runs;
    for (const RunGroup& runs : runs_by_method) single_runs.push_back({runs[run_index]});
    results.push_back(SummarizeSubset(single_runs));
  }
  return results;
}

std::vector<SiteResult> SummarizeSites(std::span<const RunGroup> runs_by_method,
                                       std::span<const int> site_indices_by_patient) {
  // Keyed by site index, method index and repeat index.
  std::map<int, std::map<size_t, std::map<int, RunResult>>> pooled_runs;
  for (const auto& [method_index, runs] : std::views::enumerate(runs_by_method)) {
    for (const RunResult* run : runs) {
      const Predictions& predictions = run->predictions;
      for (size_t i = 0; i < predictions.size(); ++i) {
        const int site_index = site_indices_by_patient[predictions.patient_indices[i]];
        AppendCase(predictions, i,
                   pooled_runs[site_index][method_index][run->repeat_index].predictions);
      }
    }
  }
  std::vector<SiteResult> results;
  for (const auto& [site_index, site_runs] : pooled_runs) {
    std::vector<RunGroup> groups(runs_by_method.size());
    for (const auto& [method_index, repeats] : site_runs) {
      for (const RunResult& run : repeats | std::views::values)
        groups[method_index].push_back(&run);
    }
    results.push_back({site_index, SummarizeSubset(groups)});
  }
  std::ranges::stable_sort(results, std::greater(),
                           [](const SiteResult& site) { return site.result.patient_count; });
  return results;
}

}  // namespace slideaug::trainer
