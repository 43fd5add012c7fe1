#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/trainer/stats/bootstrap.h"
#include "client/trainer/stats/kaplan_meier.h"

namespace slideaug::trainer {

inline constexpr double kSignificanceLevel = 0.05;

// The first test accounts for the sampling of test patients: DeLong's test for an AUC, and a
// jackknife z-test for a C-index. The other two tests account for the randomness of training.
enum SignificanceTest : uint8_t { kPatientSampling, kPairedT, kPermutation };

enum class Verdict : uint8_t {
  kBetter,
  kWorse,
  kUnconfirmed,     // The interval excludes zero, but an adjusted p-value is not significant.
  kNotSignificant,  // The interval includes zero.
  kTooFewRuns,
};

// The paired difference between the mean score of a method and that of the baseline (first) method.
struct ScoreDifference {
  Verdict ComputeVerdict() const;

  Estimate mean;
  std::vector<double> run_differences;
  std::array<double, 3> p_values{};  // Indexed by SignificanceTest.
  std::array<double, 3> q_values{};  // `p_values` adjusted over all differences in the study.
};

// The metrics of one method, averaged over folds and repeats.
struct MethodSummary {
  std::string method;
  Estimate score;  // See Scorer.
  Estimate accuracy;
  std::vector<double> roc_curve;
  RiskGroups risk_groups;  // For survival, in place of `accuracy` and `roc_curve`.
  std::optional<ScoreDifference> difference;  // Unset for the baseline.
};

// All methods on one test set at one label fraction.
struct Comparison {
  std::string test_set;
  double label_fraction = 1;
  bool is_survival = false;
  int run_count = 0;  // Per method.
  int test_patient_count = 0;
  std::vector<MethodSummary> methods;  // The first is the baseline.
  std::vector<RunGroup> runs_by_method;
};

// Returns one comparison per test set and label fraction, in order of first occurrence. Every
// method must have the same runs in the same order. The comparisons point into `results`.
std::vector<Comparison> CompareMethods(std::span<const RunResult> results);

}  // namespace slideaug::trainer
