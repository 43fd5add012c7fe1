#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <span>
#include <vector>

#include "client/trainer/report/report.h"
#include "client/trainer/stats/comparison.h"

// Builds the data for templates/plot.html.

namespace slideaug::trainer {

// A linear axis that covers a set of values and starts and ends at a tick. The tick spacing is the
// smallest of 1, 2 or 5 times a power of ten that gives at most `max_tick_count` ticks.
class Axis {
 public:
  // `values` must be finite, and `max_tick_count` at least 3.
  Axis(std::span<const double> values, int max_tick_count);

  // Maps `value` to SVG units in [0, 300], rounded to one decimal place.
  double ToPosition(double value) const;

  nlohmann::json BuildTicks() const;

 private:
  double tick_spacing_ = 1;
  int64_t first_tick_index_ = 0;
  int64_t last_tick_index_ = 1;
};

nlohmann::json GetLineStyle(size_t series_index);

// The remaining functions return arrays of plots.

// Returns the ROC curves in one plot or, for survival, a Kaplan-Meier plot for each method.
nlohmann::json BuildCurvePlots(const Comparison& comparison);

// Returns one plot of AUC against cutoff radius for each label fraction.
nlohmann::json BuildLowPassPlots(std::span<const Comparison> comparisons);

// Plots each augmented projection over the original one. All plots share their axes.
nlohmann::json BuildFeaturePlots(std::span<const PlotSeries> projections);

}  // namespace slideaug::trainer
