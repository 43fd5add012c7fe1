#include "client/trainer/stats/statistics.h"

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>
#include <cmath>
#include <functional>
#include <limits>
#include <random>

namespace slideaug::trainer {

namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

}  // namespace

double ComputeMean(std::span<const double> values) {
  double sum = 0;
  double value_count = 0;
  for (const double value : values) {
    if (std::isnan(value)) continue;
    sum += value;
    ++value_count;
  }
  return value_count > 0 ? sum / value_count : kNan;
}

Interval ComputePercentileInterval(std::vector<double> values) {
  std::erase_if(values, [](double value) { return std::isnan(value); });
  if (values.empty()) return {kNan, kNan};
  std::ranges::sort(values);
  const auto compute_quantile = [&](double probability) {
    const double position = probability * static_cast<double>(values.size() - 1);
    return std::lerp(values[std::floor(position)], values[std::ceil(position)],
                     position - std::floor(position));
  };
  return {compute_quantile(0.025), compute_quantile(0.975)};
}

double ComputeZTestPValue(double difference, double variance) {
  if (difference == 0) return 1;
  return std::erfc(std::abs(difference) / std::sqrt(2 * variance));
}

double ComputePairedTTestPValue(std::span<const double> differences) {
  const auto pair_count = static_cast<double>(differences.size());
  if (pair_count < 2) return kNan;
  const double mean = ComputeMean(differences);
  double sum_of_squares = 0;
  for (const double difference : differences)
    sum_of_squares += (difference - mean) * (difference - mean);
  if (sum_of_squares == 0) return mean == 0 ? 1 : 0;
  const double t_statistic =
      std::abs(mean) / std::sqrt(sum_of_squares / (pair_count - 1) / pair_count);
  return 2 * boost::math::cdf(boost::math::students_t(pair_count - 1), -t_statistic);
}

double ComputePermutationTestPValue(std::span<const double> differences) {
  constexpr size_t kMaxExactPairCount = 16;
  const bool is_exact = differences.size() <= kMaxExactPairCount;
  const uint64_t permutation_count = uint64_t{1}
                                     << std::min(differences.size(), kMaxExactPairCount);
  const double observed_statistic = std::abs(std::ranges::fold_left(differences, 0.0, std::plus()));
  std::mt19937_64 generator(0);
  // The Monte Carlo estimate counts the observed signs as one permutation, so it is never 0.
  double extreme_count = is_exact ? 0 : 1;
  for (uint64_t permutation_index = 0; permutation_index < permutation_count; ++permutation_index) {
    double sum = 0;
    uint64_t sign_bits = permutation_index;
    for (size_t i = 0; i < differences.size(); ++i, sign_bits >>= 1) {
      if (!is_exact && i % 64 == 0) sign_bits = generator();
      sum += sign_bits % 2 == 0 ? differences[i] : -differences[i];
    }
    extreme_count += std::abs(sum) >= observed_statistic - kRoundingTolerance ? 1 : 0;
  }
  return extreme_count / static_cast<double>(is_exact ? permutation_count : permutation_count + 1);
}

std::vector<double> AdjustPValues(std::span<const double> p_values) {
  std::vector<double> adjusted_values(p_values.begin(), p_values.end());
  std::vector<double*> ranked_values;
  for (double& p_value : adjusted_values) {
    if (!std::isnan(p_value)) ranked_values.push_back(&p_value);
  }
  std::ranges::sort(ranked_values, {}, [](const double* p_value) { return *p_value; });
  const auto test_count = static_cast<double>(ranked_values.size());
  double running_minimum = 1;
  for (size_t rank = ranked_values.size(); rank > 0; --rank) {
    double& p_value = *ranked_values[rank - 1];
    running_minimum = std::min(running_minimum, p_value * test_count / static_cast<double>(rank));
    p_value = running_minimum;
  }
  return adjusted_values;
}

}  // namespace slideaug::trainer
