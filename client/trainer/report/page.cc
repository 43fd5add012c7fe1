#include "client/trainer/report/page.h"

#include <algorithm>
#include <inja/inja.hpp>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "client/trainer/report/page_data.h"
#include "client/trainer/report/page_template.h"
#include "client/trainer/report/plots.h"
#include "client/trainer/report/result_formatting.h"

namespace slideaug::trainer {

std::string RenderPage(const Report& report, std::span<const Comparison> comparisons,
                       std::span<const Section> sections, const PageStamp& stamp) {
  using nlohmann::json;
  const StudyDescription& description = report.description;
  const bool is_survival = report.cohort.is_survival;
  const bool has_tiles = description.sample_kind == SampleKind::kTile;
  const auto has_test_set = [&](std::string_view prefix) {
    return std::ranges::any_of(comparisons, [&](const Comparison& comparison) {
      return comparison.test_set.starts_with(prefix);
    });
  };
  json data = {{"command_digest", stamp.command_digest},
               {"date", stamp.date},
               {"version", kVersion},
               {"is_survival", is_survival},
               {"has_tiles", has_tiles},
               {"has_sites", report.cohort.HasSites()},
               {"has_multiple_methods", description.methods.size() > 1},
               {"has_shifted_set", has_test_set("shifted")},
               {"has_stylised_set", has_test_set("stylised")},
               {"scores_validation", has_test_set("val")},
               {"sample_noun", has_tiles ? "tile" : "slide"},
               {"score_name", GetScoreName(comparisons[0])},
               {"patient_test", is_survival ? "Jackknife test" : "DeLong's test"},
               {"gain_count", comparisons.size() * (description.methods.size() - 1)},
               {"resample_count", kResampleCount},
               {"significance_level", kSignificanceLevel},
               {"min_interval_patient_count", kMinIntervalPatientCount},
               {"summary", BuildSummaryData(sections)},
               {"design", BuildDesignData(report.cohort, description)},
               {"feature_plots", BuildFeaturePlots(report.feature_projections)},
               {"low_pass_plots", BuildLowPassPlots(comparisons)}};
  for (const Section& section : sections) {
    json& section_data = data["sections"].emplace_back(BuildResultData(section.comparison));
    section_data["is_expanded"] =
        section.comparison.label_fraction == std::ranges::max(description.label_fractions);
    section_data["run_tables"] = BuildRunTables(section);
    section_data["site_tables"] = BuildSiteTables(report.cohort, section);
  }
  inja::Environment environment;
  environment.set_html_autoescape(true);
  environment.set_search_included_templates_in_files(false);
  for (const auto& [name, text] : kTemplates)
    environment.include_template(std::string(name), environment.parse(text));
  return environment.render(R"({% include "page.html" %})", data);
}

}  // namespace slideaug::trainer
