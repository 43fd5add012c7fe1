#include "client/trainer/stats/comparison.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <ranges>

#include "client/trainer/stats/scorer.h"

namespace slideaug::trainer {

namespace {

constexpr int kRocPointCount = 101;

// Groups `runs` by the value of `field`, in order of first occurrence.
template <typename Key>
std::vector<RunGroup> GroupRuns(const RunGroup& runs, Key RunResult::* field) {
  std::vector<RunGroup> groups;
  for (const RunResult* run : runs) {
    const auto it = std::ranges::find(groups, run->*field,
                                      [&](const RunGroup& group) { return group[0]->*field; });
    (it == groups.end() ? groups.emplace_back() : *it).push_back(run);
  }
  return groups;
}

ScoreDifference ComputeScoreDifference(const Bootstrap& bootstrap, size_t method_index) {
  ScoreDifference difference{.mean = bootstrap.EstimateGain(method_index, kScore),
                             .run_differences = bootstrap.ComputeRunGains(method_index, kScore)};
  std::vector<double> influences(bootstrap.patient_indices().back() + 1);
  const double run_weight = 1 / static_cast<double>(difference.run_differences.size());
  for (const auto& [candidate_scorer, baseline_scorer] :
       std::views::zip(bootstrap.scorers(method_index), bootstrap.scorers(0))) {
    candidate_scorer->AccumulateInfluence(run_weight, influences);
    baseline_scorer->AccumulateInfluence(-run_weight, influences);
  }
  const double variance =
      std::inner_product(influences.begin(), influences.end(), influences.begin(), 0.0);
  difference.p_values = {ComputeZTestPValue(difference.mean.value, variance),
                         ComputePairedTTestPValue(difference.run_differences),
                         ComputePermutationTestPValue(difference.run_differences)};
  return difference;
}

std::vector<double> ComputeMeanRocCurve(std::span<const std::unique_ptr<Scorer>> scorers) {
  std::vector<double> mean_curve(kRocPointCount);
  for (const auto& scorer : scorers) {
    std::ranges::transform(
        mean_curve, scorer->ComputeRocCurve(kRocPointCount), mean_curve.begin(),
        [&](double sum, double rate) { return sum + rate / static_cast<double>(scorers.size()); });
  }
  return mean_curve;
}

// Leaves the q-values unset, because they depend on the other comparisons of the study.
Comparison BuildComparison(const std::vector<RunGroup>& runs_by_method) {
  const RunGroup& baseline_runs = runs_by_method[0];
  const Bootstrap bootstrap(runs_by_method);
  Comparison comparison{.test_set = baseline_runs[0]->test_set,
                        .label_fraction = baseline_runs[0]->label_fraction,
                        .is_survival = baseline_runs[0]->predictions.IsSurvival(),
                        .run_count = static_cast<int>(baseline_runs.size()),
                        .test_patient_count = static_cast<int>(bootstrap.patient_indices().size()),
                        .runs_by_method = runs_by_method};
  for (const auto& [method_index, runs] : std::views::enumerate(runs_by_method)) {
    MethodSummary summary{.method = runs[0]->method,
                          .score = bootstrap.EstimateMetric(method_index, kScore),
                          .accuracy = bootstrap.EstimateMetric(method_index, kAccuracy)};
    if (comparison.is_survival) {
      std::vector<const Predictions*> predictions;
      predictions.reserve(runs.size());
      for (const RunResult* run : runs) predictions.push_back(&run->predictions);
      summary.risk_groups = SplitByRisk(predictions);
    } else {
      summary.roc_curve = ComputeMeanRocCurve(bootstrap.scorers(method_index));
    }
    if (method_index > 0) summary.difference = ComputeScoreDifference(bootstrap, method_index);
    comparison.methods.push_back(std::move(summary));
  }
  return comparison;
}

void ComputeQValues(std::span<Comparison> comparisons) {
  std::vector<ScoreDifference*> differences;
  for (Comparison& comparison : comparisons) {
    for (MethodSummary& summary : comparison.methods | std::views::drop(1))
      differences.push_back(&*summary.difference);
  }
  for (const SignificanceTest test : {kPatientSampling, kPairedT, kPermutation}) {
    std::vector<double> p_values(differences.size());
    std::ranges::transform(differences, p_values.begin(), [&](const ScoreDifference* difference) {
      return difference->p_values[test];
    });
    for (const auto [difference, q_value] : std::views::zip(differences, AdjustPValues(p_values)))
      difference->q_values[test] = q_value;
  }
}

}  // namespace

Verdict ScoreDifference::ComputeVerdict() const {
  if (run_differences.size() < 2) return Verdict::kTooFewRuns;
  if (mean.interval.low <= 0 && mean.interval.high >= 0) return Verdict::kNotSignificant;
  if (q_values[kPatientSampling] >= kSignificanceLevel || q_values[kPairedT] >= kSignificanceLevel)
    return Verdict::kUnconfirmed;
  return mean.interval.low > 0 ? Verdict::kBetter : Verdict::kWorse;
}

std::vector<Comparison> CompareMethods(std::span<const RunResult> results) {
  RunGroup all_runs;
  for (const RunResult& result : results) all_runs.push_back(&result);
  std::vector<Comparison> comparisons;
  for (const RunGroup& test_set_runs : GroupRuns(all_runs, &RunResult::test_set)) {
    for (const RunGroup& fraction_runs : GroupRuns(test_set_runs, &RunResult::label_fraction))
      comparisons.push_back(BuildComparison(GroupRuns(fraction_runs, &RunResult::method)));
  }
  ComputeQValues(comparisons);
  return comparisons;
}

}  // namespace slideaug::trainer
