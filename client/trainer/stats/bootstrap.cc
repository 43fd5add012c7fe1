#include "client/trainer/stats/bootstrap.h"

#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <ranges>
#include <set>

namespace slideaug::trainer {

namespace {

double ComputeMetric(const Scorer& scorer, Metric metric, std::span<const double> patient_weights) {
  return metric == kScore ? scorer.ComputeScore(patient_weights)
                          : scorer.ComputeAccuracy(patient_weights);
}

std::vector<double> SubtractValues(std::vector<double> values, std::span<const double> baseline) {
  std::ranges::transform(values, baseline, values.begin(), std::minus());
  return values;
}

}  // namespace

Bootstrap::Bootstrap(std::span<const RunGroup> runs_by_method) : methods_(runs_by_method.size()) {
  for (auto [runs, method] : std::views::zip(runs_by_method, methods_)) {
    for (const RunResult* run : runs) method.scorers.push_back(Scorer::Create(run->predictions));
  }
  const RunGroup& runs = runs_by_method[0];
  std::set<int> patients;
  std::map<int, std::vector<size_t>> run_indices_by_fold;
  for (const auto [run_index, run] : std::views::enumerate(runs)) {
    patients.insert_range(run->predictions.patient_indices);
    run_indices_by_fold[run->fold_index].push_back(run_index);
  }
  patient_indices_.assign_range(patients);

  std::mt19937_64 generator(0);
  const auto draw_element = [&](const auto& values) { return values[generator() % values.size()]; };
  std::vector<double> patient_weights(patient_indices_.back() + 1);
  std::vector<size_t> run_indices(runs.size());
  std::vector<double> run_metrics(runs.size());
  for (int resample_index = 0; resample_index < kResampleCount; ++resample_index) {
    for (const int patient_index : patient_indices_) patient_weights[patient_index] = 0;
    for (size_t i = 0; i < patient_indices_.size(); ++i)
      ++patient_weights[draw_element(patient_indices_)];
    for (auto [run, run_index] : std::views::zip(runs, run_indices))
      run_index = draw_element(run_indices_by_fold[run->fold_index]);
    for (Method& method : methods_) {
      for (const Metric metric : kMetrics) {
        for (auto [run_index, value] : std::views::zip(run_indices, run_metrics))
          value = ComputeMetric(*method.scorers[run_index], metric, patient_weights);
        method.resampled_means[metric].push_back(ComputeMean(run_metrics));
      }
    }
  }
}

std::vector<double> Bootstrap::Method::ComputeRunMetrics(Metric metric) const {
  std::vector<double> values;
  values.reserve(scorers.size());
  for (const auto& scorer : scorers) values.push_back(ComputeMetric(*scorer, metric, {}));
  return values;
}

Estimate Bootstrap::EstimateMetric(size_t method_index, Metric metric) const {
  const Method& method = methods_[method_index];
  return {ComputeMean(method.ComputeRunMetrics(metric)),
          ComputePercentileInterval(method.resampled_means[metric])};
}

Estimate Bootstrap::EstimateGain(size_t method_index, Metric metric) const {
  return {ComputeMean(ComputeRunGains(method_index, metric)),
          ComputePercentileInterval(SubtractValues(methods_[method_index].resampled_means[metric],
                                                   methods_[0].resampled_means[metric]))};
}

std::vector<double> Bootstrap::ComputeRunGains(size_t method_index, Metric metric) const {
  return SubtractValues(methods_[method_index].ComputeRunMetrics(metric),
                        methods_[0].ComputeRunMetrics(metric));
}

}  // namespace slideaug::trainer
