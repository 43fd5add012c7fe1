#include "client/trainer/report/plots.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/trainer/report/result_formatting.h"

namespace slideaug::trainer {

namespace {

using nlohmann::json;

// The length of every axis in SVG units. The templates assume this value.
constexpr double kAxisLength = 300;
// With more ticks, labels of six characters overlap.
constexpr int kMaxTickCount = 7;

enum class PlotKind : uint8_t { kLine, kScatter };

// Builds the data of one plot. The axes cover `axis_series`, or `series_list` if that is empty.
json BuildPlot(std::string_view title, std::string_view x_label, std::string_view y_label,
               std::span<const PlotSeries> series_list, PlotKind kind = PlotKind::kLine,
               std::span<const PlotSeries> axis_series = {}) {
  std::vector<double> x_values;
  std::vector<double> y_values;
  for (const PlotSeries& series : axis_series.empty() ? series_list : axis_series) {
    for (const auto [x, y] : series.points) {
      x_values.push_back(x);
      y_values.push_back(y);
    }
  }
  const Axis x_axis(x_values, kMaxTickCount);
  const Axis y_axis(y_values, kMaxTickCount);
  const bool is_scatter = kind == PlotKind::kScatter;
  json plot = {{"title", title},
               {"x_label", x_label},
               {"y_label", y_label},
               {"x_ticks", x_axis.BuildTicks()},
               {"y_ticks", y_axis.BuildTicks()},
               {"is_scatter", is_scatter}};
  for (const auto& [series_index, series] : std::views::enumerate(series_list)) {
    std::string svg_path;
    for (const auto [x, y] : series.points) {
      absl::StrAppend(&svg_path, is_scatter || svg_path.empty() ? "M" : "L", x_axis.ToPosition(x),
                      " ", kAxisLength - y_axis.ToPosition(y), is_scatter ? "h0" : "");
    }
    plot["series"].push_back({{"name", series.name},
                              {"svg_path", svg_path},
                              {"style", GetLineStyle(series_index * (is_scatter ? 2 : 1))}});
  }
  return plot;
}

json BuildRocPlot(const Comparison& comparison) {
  std::vector<PlotSeries> curves;
  for (const MethodSummary& summary : comparison.methods) {
    PlotSeries& curve = curves.emplace_back(summary.method);
    curve.points.push_back({0, 0});
    const auto last_index = static_cast<double>(summary.roc_curve.size() - 1);
    for (const auto [point_index, true_positive_rate] : std::views::enumerate(summary.roc_curve)) {
      curve.points.push_back(
          {static_cast<double>(point_index) / last_index, std::min(1.0, true_positive_rate)});
    }
  }
  return BuildPlot(FormatSectionTitle(comparison), "false positive rate", "true positive rate",
                   curves);
}

// Returns one plot for each method. All plots share their axes.
json BuildKaplanMeierPlots(const Comparison& comparison) {
  json plots = json::array();
  for (const MethodSummary& summary : comparison.methods) {
    const auto& [low_risk, high_risk] = summary.risk_groups;
    std::vector<PlotSeries> curves;
    double max_time = 0;
    for (const auto& [name, outcomes] : {std::pair{"low", &low_risk}, {"high", &high_risk}}) {
      curves.push_back(
          {absl::StrCat(name, " risk: ", outcomes->size(), " patients, ",
                        std::ranges::count_if(*outcomes, &SurvivalOutcome::has_event), " events"),
           ComputeKaplanMeierCurve(*outcomes)});
      max_time = std::max(max_time, curves.back().points.back()[0]);
    }
    const std::string p_value = FormatPValue(ComputeLogRankPValue(low_risk, high_risk));
    plots.push_back(BuildPlot(absl::StrCat(summary.method, " (log-rank p",
                                           p_value.starts_with('<') ? "" : "=", p_value, ")"),
                              "time, in the unit of the label table",
                              "Kaplan-Meier survival probability", curves, PlotKind::kLine,
                              std::array{PlotSeries{.points = {{0, 0}, {max_time, 1}}}}));
  }
  return plots;
}

}  // namespace

Axis::Axis(std::span<const double> values, int max_tick_count) {
  const auto [min_value, max_value] = std::ranges::minmax(values);
  const double range = std::max(max_value - min_value, 1e-2);
  for (int exponent = static_cast<int>(std::floor(std::log10(range / max_tick_count)));;
       ++exponent) {
    for (const int multiplier : {1, 2, 5}) {
      tick_spacing_ = multiplier * std::pow(10, exponent);
      first_tick_index_ = std::lround(std::floor(min_value / tick_spacing_));
      last_tick_index_ =
          std::max(first_tick_index_ + 1, std::lround(std::ceil(max_value / tick_spacing_)));
      if (last_tick_index_ - first_tick_index_ < max_tick_count) return;
    }
  }
}

double Axis::ToPosition(double value) const {
  return std::round(10 * kAxisLength *
                    (value / tick_spacing_ - static_cast<double>(first_tick_index_)) /
                    static_cast<double>(last_tick_index_ - first_tick_index_)) /
         10;
}

json Axis::BuildTicks() const {
  json ticks;
  for (int64_t tick_index = first_tick_index_; tick_index <= last_tick_index_; ++tick_index) {
    const double value = static_cast<double>(tick_index) * tick_spacing_;
    ticks.push_back({{"position", ToPosition(value)}, {"label", absl::StrCat(value)}});
  }
  return ticks;
}

// Uses the colour-blind-safe Okabe-Ito palette, then repeats it with dashed and dotted lines.
json GetLineStyle(size_t series_index) {
  constexpr std::array kPalette = {"#333333", "#0072b2", "#d55e00", "#009e73",
                                   "#cc79a7", "#e69f00", "#56b4e9"};
  constexpr std::array kDashArrays = {"none", "5 3", "1.5 3"};
  return {{"colour", kPalette[series_index % kPalette.size()]},
          {"dash_array", kDashArrays[series_index / kPalette.size() % kDashArrays.size()]}};
}

json BuildCurvePlots(const Comparison& comparison) {
  return comparison.is_survival ? BuildKaplanMeierPlots(comparison)
                                : json::array({BuildRocPlot(comparison)});
}

json BuildLowPassPlots(std::span<const Comparison> comparisons) {
  std::map<double, std::vector<PlotSeries>> series_by_fraction;
  for (const Comparison& comparison : comparisons) {
    if (!comparison.test_set.starts_with(kLowPassPrefix)) continue;
    const double cutoff_radius = std::stod(comparison.test_set.substr(kLowPassPrefix.size()));
    std::vector<PlotSeries>& series_list = series_by_fraction[comparison.label_fraction];
    series_list.resize(comparison.methods.size());
    for (auto [series, summary] : std::views::zip(series_list, comparison.methods)) {
      series.name = summary.method;
      series.points.push_back({cutoff_radius, summary.score.value});
    }
  }
  json plots = json::array();
  for (const auto& [label_fraction, series_list] : series_by_fraction) {
    plots.push_back(BuildPlot(absl::StrCat(100 * label_fraction, "% of the training labels"),
                              "cutoff frequency (cycles per tile)", "macro AUC", series_list));
  }
  return plots;
}

json BuildFeaturePlots(std::span<const PlotSeries> projections) {
  json plots = json::array();
  for (const PlotSeries& projection : projections | std::views::drop(1)) {
    plots.push_back(BuildPlot(projection.name, "principal component 1", "principal component 2",
                              std::array{projections[0], projection}, PlotKind::kScatter,
                              projections));
  }
  return plots;
}

}  // namespace slideaug::trainer
