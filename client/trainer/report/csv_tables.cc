#include "client/trainer/report/csv_tables.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <ranges>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/trainer/report/result_formatting.h"
#include "client/trainer/stats/scorer.h"
#include "core/io/tables/csv_writer.h"

namespace slideaug::trainer {

namespace {

constexpr size_t kMaxHardestCaseCount = 10;

void AppendPredictionRows(const Cohort& cohort, const RunResult& run, CsvWriter& writer) {
  const Predictions& predictions = run.predictions;
  for (size_t i = 0; i < predictions.size(); ++i) {
    const auto append_row = [&](const auto&... cells) {
      writer.AppendRow(run.test_set, run.label_fraction, run.method, run.fold_index,
                       run.repeat_index, predictions.ids[i],
                       cohort.patients[predictions.patient_indices[i]], cells...);
    };
    if (cohort.is_survival) {
      append_row(predictions.outcomes[i].time, predictions.outcomes[i].has_event ? 1 : 0,
                 predictions.risks[i]);
    } else {
      append_row(cohort.classes[predictions.labels[i]],
                 cohort.classes[predictions.GetPredictedLabel(i)],
                 std::vector(std::from_range, predictions.GetProbabilities(i)));
    }
  }
}

std::vector<double> ToCells(const Estimate& estimate) {
  return {estimate.value, estimate.interval.low, estimate.interval.high};
}

// Returns the column names for ToCells of each of the estimates `names`.
std::vector<std::string> ListEstimateColumns(const std::vector<std::string>& names) {
  std::vector<std::string> columns;
  for (const std::string& name : names)
    columns.insert(columns.end(), {name, name + "_low", name + "_high"});
  return columns;
}

void AppendSiteRows(const Cohort& cohort, const Comparison& comparison, const SiteResult& site,
                    CsvWriter& writer) {
  const SubsetResult& result = site.result;
  const bool has_site = site.site_index != kNoSingleSite;
  for (const auto& [summary, metric_results] :
       std::views::zip(comparison.methods, result.methods)) {
    std::vector<double> cells;
    bool lacks_interval = false;
    for (const MetricResult& entry :
         metric_results | std::views::take(cohort.is_survival ? 1 : 2)) {
      for (const Estimate& estimate : {entry.metric, entry.gain}) {
        cells.append_range(ToCells(estimate));
        lacks_interval |= !std::isnan(estimate.value) && std::isnan(estimate.interval.low);
      }
    }
    std::vector<std::string> notes;
    if (!has_site) notes.emplace_back("patients with no site or with several");
    if (std::isnan(metric_results[kScore].metric.value)) {
      notes.push_back(absl::StrCat(GetScoreName(comparison),
                                   " undefined: ", GetUndefinedScoreReason(comparison)));
    }
    if (lacks_interval) notes.emplace_back("interval omitted: too few patients or zero width");
    writer.AppendRow(
        comparison.test_set, comparison.label_fraction,
        has_site ? cohort.sites[site.site_index] : "", summary.method, result.patient_count,
        result.case_count,
        cohort.is_survival ? std::vector<int>{result.event_count} : result.class_patient_counts,
        cells, absl::StrJoin(notes, "; "));
  }
}

}  // namespace

std::pair<std::string, std::string> FormatRunTables(const Report& report) {
  const Cohort& cohort = report.cohort;
  CsvWriter runs_writer;
  CsvWriter predictions_writer;
  const std::vector<std::string> run_columns = {"test_set", "label_fraction", "method", "fold",
                                                "repeat"};
  if (cohort.is_survival) {
    runs_writer.AppendRow(run_columns, "cases", "c_index");
    predictions_writer.AppendRow(run_columns, "id", "patient", "time", "event", "risk");
  } else {
    runs_writer.AppendRow(run_columns, "cases", "auc", "accuracy");
    predictions_writer.AppendRow(run_columns, "id", "patient", "label", "predicted",
                                 GetProbabilityColumnNames(cohort.classes));
  }
  for (const RunResult& run : report.results) {
    const std::unique_ptr<Scorer> scorer = Scorer::Create(run.predictions);
    std::vector<double> metrics = {scorer->ComputeScore({})};
    if (!cohort.is_survival) metrics.push_back(scorer->ComputeAccuracy({}));
    runs_writer.AppendRow(run.test_set, run.label_fraction, run.method, run.fold_index,
                          run.repeat_index, run.predictions.size(), metrics);
    AppendPredictionRows(cohort, run, predictions_writer);
  }
  return {runs_writer.contents(), predictions_writer.contents()};
}

std::string FormatSummaryTable(std::span<const Comparison> comparisons) {
  CsvWriter writer;
  const bool is_survival = comparisons[0].is_survival;
  const std::vector<std::string> estimate_columns =
      is_survival ? ListEstimateColumns({"c_index", "gain"})
                  : ListEstimateColumns({"auc", "accuracy", "gain"});
  const std::string patient_test = is_survival ? "jackknife" : "delong";
  writer.AppendRow("test_set", "label_fraction", "method", "runs", "patients", estimate_columns,
                   "p_" + patient_test, "p_paired_t", "p_permutation", "q_" + patient_test,
                   "q_paired_t", "q_permutation", "verdict");
  for (const Comparison& comparison : comparisons) {
    for (const MethodSummary& summary : comparison.methods) {
      const std::optional<ScoreDifference>& difference = summary.difference;
      std::vector<double> metric_cells = ToCells(summary.score);
      if (!is_survival) metric_cells.append_range(ToCells(summary.accuracy));
      // The gain*, p_* and q_* columns, which are empty for the baseline.
      std::vector<double> difference_cells(9, std::nan(""));
      if (difference) {
        difference_cells = ToCells(difference->mean);
        difference_cells.append_range(difference->p_values);
        difference_cells.append_range(difference->q_values);
      }
      writer.AppendRow(comparison.test_set, comparison.label_fraction, summary.method,
                       comparison.run_count, comparison.test_patient_count, metric_cells,
                       difference_cells,
                       difference ? GetVerdictName(difference->ComputeVerdict()) : "");
    }
  }
  return writer.contents();
}

std::string FormatSiteTable(const Cohort& cohort, std::span<const Section> sections) {
  std::vector<std::string> columns;
  if (cohort.is_survival) {
    columns.emplace_back("events");
    columns.append_range(ListEstimateColumns({"c_index", "gain"}));
  } else {
    for (const std::string& class_name : cohort.classes)
      columns.push_back("patients_" + class_name);
    columns.append_range(ListEstimateColumns({"auc", "gain", "accuracy", "accuracy_gain"}));
  }
  CsvWriter writer;
  writer.AppendRow("test_set", "label_fraction", "site", "method", "patients", "cases", columns,
                   "note");
  for (const Section& section : sections) {
    for (const SiteResult& site : section.sites)
      AppendSiteRows(cohort, section.comparison, site, writer);
  }
  return writer.contents();
}

std::string FormatHardestCaseTable(const Report& report) {
  CsvWriter writer;
  writer.AppendRow("id", "label", "probability");
  if (report.cohort.is_survival) return writer.contents();
  std::map<std::pair<std::string, int>, std::vector<double>> probabilities_by_case;
  for (const RunResult& result : report.results) {
    if (result.test_set != report.results[0].test_set) continue;
    const Predictions& predictions = result.predictions;
    for (size_t i = 0; i < predictions.size(); ++i) {
      const int label = predictions.labels[i];
      probabilities_by_case[{predictions.ids[i], label}].push_back(
          predictions.GetProbabilities(i)[label]);
    }
  }
  std::multimap<double, std::pair<std::string, int>> cases_by_probability;
  for (const auto& [id_and_label, probabilities] : probabilities_by_case)
    cases_by_probability.emplace(ComputeMean(probabilities), id_and_label);
  for (const auto& [probability, id_and_label] :
       cases_by_probability | std::views::take(kMaxHardestCaseCount))
    writer.AppendRow(id_and_label.first, report.cohort.classes[id_and_label.second], probability);
  return writer.contents();
}

}  // namespace slideaug::trainer
