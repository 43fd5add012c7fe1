#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/trainer/stats/predictions.h"
#include "client/trainer/stats/scorer.h"
#include "client/trainer/stats/statistics.h"

namespace slideaug::trainer {

inline constexpr int kResampleCount = 2000;

// The result of evaluating one trained model on one test set.
struct RunResult {
  std::string test_set;
  double label_fraction = 1;
  std::string method;
  int fold_index = 0;
  int repeat_index = 0;
  int training_patient_count = 0;
  Predictions predictions;
};

using RunGroup = std::vector<const RunResult*>;

// A point estimate and its 95% confidence interval.
struct Estimate {
  double value = 0;
  Interval interval;
};

// See Scorer.
enum Metric : uint8_t { kScore, kAccuracy };
inline constexpr std::array kMetrics = {kScore, kAccuracy};

// Resamples the test patients, and the repeats within each fold. All methods are scored on the same
// resamples, so their differences are paired. An undefined metric is NaN.
class Bootstrap {
 public:
  // Every method must have the same runs in the same order, and the first method is the baseline.
  // The runs must outlive this object.
  explicit Bootstrap(std::span<const RunGroup> runs_by_method);

  // Returns the mean over the method's runs.
  Estimate EstimateMetric(size_t method_index, Metric metric) const;

  // Returns the mean of ComputeRunGains.
  Estimate EstimateGain(size_t method_index, Metric metric) const;

  // Returns the method's metric minus the baseline's, for each run.
  std::vector<double> ComputeRunGains(size_t method_index, Metric metric) const;

  // One for each run.
  std::span<const std::unique_ptr<Scorer>> scorers(size_t method_index) const {
    return methods_[method_index].scorers;
  }

  // Ascending, without duplicates.
  const std::vector<int>& patient_indices() const { return patient_indices_; }

 private:
  struct Method {
    // Returns the metric of each run.
    std::vector<double> ComputeRunMetrics(Metric metric) const;

    std::vector<std::unique_ptr<Scorer>> scorers;
    std::array<std::vector<double>, kMetrics.size()> resampled_means;
  };

  std::vector<Method> methods_;
  std::vector<int> patient_indices_;
};

}  // namespace slideaug::trainer
