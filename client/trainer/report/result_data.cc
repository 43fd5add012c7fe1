#include <algorithm>
#include <cmath>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/trainer/report/page_data.h"
#include "client/trainer/report/plots.h"
#include "client/trainer/report/result_formatting.h"

namespace slideaug::trainer {

namespace {

using nlohmann::json;

// The limits at which a table fits the width of a printed page.
constexpr int kMaxGainTickCount = 6;
constexpr size_t kMaxGainsPerTable = 3;

json BuildEstimateCell(const Estimate& estimate, std::string (*format_value)(double)) {
  if (std::isnan(estimate.value)) return {};
  return {{"value", format_value(estimate.value)},
          {"interval", FormatInterval(estimate.interval, format_value)}};
}

// Returns an axis in percentage points that covers every run's gain and every confidence interval.
Axis CreateGainAxis(const Comparison& comparison) {
  std::vector<double> gains = {-0.5, 0.5};  // A shorter axis would have wider labels.
  for (const MethodSummary& summary : comparison.methods) {
    if (!summary.difference) continue;
    for (const double gain : summary.difference->run_differences) gains.push_back(100 * gain);
    const Interval& interval = summary.difference->mean.interval;
    gains.insert(gains.end(), {100 * interval.low, 100 * interval.high});
  }
  return {gains, kMaxGainTickCount};
}

json BuildGainCells(const ScoreDifference& difference, const Axis& axis) {
  const auto [label, css_class] = GetPageVerdictStyle(GetPageVerdict(difference));
  json cells = BuildEstimateCell(difference.mean, FormatPoints);
  cells.update({{"verdict", label},
                {"css_class", css_class},
                {"mean_position", axis.ToPosition(100 * difference.mean.value)},
                {"low_position", axis.ToPosition(100 * difference.mean.interval.low)},
                {"high_position", axis.ToPosition(100 * difference.mean.interval.high)}});
  for (const double gain : difference.run_differences)
    cells["run_positions"].push_back(axis.ToPosition(100 * gain));
  for (const auto [p_value, q_value] : std::views::zip(difference.p_values, difference.q_values))
    cells["tests"].push_back({{"p", FormatPValue(p_value)}, {"q", FormatPValue(q_value)}});
  return cells;
}

// A row of a table of runs or of sites.
struct BreakdownRow {
  std::string name;
  std::string patient_counts;
  const SubsetResult* result;
};

bool IsDefined(const BreakdownRow& row, Metric metric) {
  return !std::isnan(row.result->methods[0][metric].metric.value);
}

json BuildGainCounts(std::span<const BreakdownRow> rows, size_t method_index, Metric metric) {
  const auto count_rows = [&](auto predicate) {
    return std::ranges::count_if(rows, predicate, [&](const BreakdownRow& row) {
      return row.result->methods[method_index][metric].gain.value;
    });
  };
  return {{"higher", count_rows([](double gain) { return gain > kRoundingTolerance; })},
          {"equal", count_rows([](double gain) { return std::abs(gain) <= kRoundingTolerance; })},
          {"lower", count_rows([](double gain) { return gain < -kRoundingTolerance; })}};
}

json BuildBreakdownRow(const BreakdownRow& row, std::span<const size_t> method_indices,
                       Metric metric) {
  json cells = json::array();
  for (const size_t method_index : method_indices) {
    const MetricResult& result = row.result->methods[method_index][metric];
    for (const json& cell : {BuildEstimateCell(result.metric, FormatMetricValue),
                             BuildEstimateCell(result.gain, FormatPoints)}) {
      if (!cell.is_null()) cells.push_back(cell);
    }
  }
  return {{"name", row.name}, {"patient_counts", row.patient_counts}, {"cells", std::move(cells)}};
}

// Appends one table for each group of methods, each with the baseline. Appends a single table
// without rows if `metric` is undefined in all of `rows`.
void AppendTables(const Comparison& comparison, Metric metric, std::string_view row_heading,
                  std::span<const BreakdownRow> rows, json& tables) {
  const size_t method_count = comparison.methods.size();
  size_t next_index = 1;
  do {
    json& table = tables.emplace_back(
        json{{"metric", metric == kScore ? GetScoreName(comparison) : "Accuracy"},
             {"undefined_reason", GetUndefinedScoreReason(comparison)},
             {"row_heading", row_heading},
             {"methods", json::array()},
             {"rows", json::array()}});
    if (std::ranges::none_of(rows, [&](const BreakdownRow& row) { return IsDefined(row, metric); }))
      return;
    std::vector<size_t> method_indices = {0};
    for (; next_index < method_count && method_indices.size() <= kMaxGainsPerTable; ++next_index) {
      method_indices.push_back(next_index);
      table["methods"].push_back({{"name", comparison.methods[next_index].method},
                                  {"gain_counts", BuildGainCounts(rows, next_index, metric)}});
    }
    for (const BreakdownRow& row : rows)
      table["rows"].push_back(BuildBreakdownRow(row, method_indices, metric));
  } while (next_index < method_count);
}

// Example: "12 patients (a: 5, b: 7)".
std::string FormatPatientCounts(const Cohort& cohort, const SubsetResult& result) {
  std::vector<std::string> parts;
  if (cohort.is_survival) parts.push_back(absl::StrCat("events: ", result.event_count));
  for (const auto& [name, count] : std::views::zip(cohort.classes, result.class_patient_counts)) {
    if (count > 0) parts.push_back(absl::StrCat(name, ": ", count));
  }
  return absl::StrCat(result.patient_count,
                      result.patient_count == 1 ? " patient (" : " patients (",
                      absl::StrJoin(parts, ", "), ")");
}

}  // namespace

json BuildResultData(const Comparison& comparison) {
  const Axis gain_axis = CreateGainAxis(comparison);
  json data = {{"title", FormatSectionTitle(comparison)},
               {"test_patient_count", comparison.test_patient_count},
               {"run_count", comparison.run_count},
               {"gain_ticks", gain_axis.BuildTicks()},
               {"zero_position", gain_axis.ToPosition(0)},
               {"plots", BuildCurvePlots(comparison)}};
  for (const auto& [method_index, summary] : std::views::enumerate(comparison.methods)) {
    data["methods"].push_back(
        {{"name", summary.method},
         {"score", BuildEstimateCell(summary.score, FormatMetricValue)},
         {"accuracy", BuildEstimateCell(summary.accuracy, FormatMetricValue)},
         {"gain", summary.difference ? BuildGainCells(*summary.difference, gain_axis) : json()},
         {"style", GetLineStyle(method_index)}});
  }
  return data;
}

json BuildRunTables(const Section& section) {
  std::vector<BreakdownRow> rows;
  for (const auto& [run, result] :
       std::views::zip(section.comparison.runs_by_method[0], section.runs)) {
    rows.push_back(
        {absl::StrCat("Fold ", run->fold_index, ", repeat ", run->repeat_index),
         absl::StrCat(run->training_patient_count, " training, ", result.patient_count, " scored"),
         &result});
  }
  json tables = json::array();
  AppendTables(section.comparison, kScore, "Run", rows, tables);
  return tables;
}

json BuildSiteTables(const Cohort& cohort, const Section& section) {
  std::vector<BreakdownRow> rows;
  rows.reserve(section.sites.size());
  for (const auto& [site_index, result] : section.sites) {
    rows.push_back(
        {site_index == kNoSingleSite ? "(no site, or several)" : cohort.sites[site_index],
         FormatPatientCounts(cohort, result), &result});
  }
  json tables = json::array();
  for (const Metric metric : kMetrics) {
    if (metric == kAccuracy && cohort.is_survival) continue;
    AppendTables(section.comparison, metric, "Site", rows, tables);
  }
  return tables;
}

}  // namespace slideaug::trainer
