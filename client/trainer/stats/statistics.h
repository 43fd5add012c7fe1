#pragma once

#include <span>
#include <vector>

namespace slideaug::trainer {

// Scores that differ by less than this are equal but for floating-point rounding.
inline constexpr double kRoundingTolerance = 1e-12;

struct Interval {
  double low = 0;
  double high = 0;
};

// Ignores NaN values. Returns NaN if there are no other values.
double ComputeMean(std::span<const double> values);

// Returns the 2.5th and 97.5th percentiles. Treats NaN values as ComputeMean does.
Interval ComputePercentileInterval(std::vector<double> values);

// The next three functions return two-sided p-values for the null hypothesis of zero difference.

double ComputeZTestPValue(double difference, double variance);

// Returns NaN for fewer than two pairs.
double ComputePairedTTestPValue(std::span<const double> differences);

// Tests the mean against all sign flips, or against 65,536 random ones for more than 16 pairs.
double ComputePermutationTestPValue(std::span<const double> differences);

// Applies the Benjamini-Hochberg false discovery rate correction. NaN values are preserved and do
// not count as tests.
std::vector<double> AdjustPValues(std::span<const double> p_values);

}  // namespace slideaug::trainer
