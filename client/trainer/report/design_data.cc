#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/trainer/report/page_data.h"
#include "client/trainer/tables/splits.h"

namespace slideaug::trainer {

namespace {

using nlohmann::json;

std::set<int> FindSites(const Cohort& cohort, std::span<const int> sample_indices) {
  std::set<int> site_indices;
  for (const int index : sample_indices) {
    const int site_index = cohort.samples[index].site_index;
    if (!cohort.sites[site_index].empty()) site_indices.insert(site_index);
  }
  return site_indices;
}

// Returns the size of each class or, for survival, of the groups with and without an event.
json CountOutcomes(const Cohort& cohort, std::span<const int> sample_indices) {
  const std::vector<std::string> names =
      cohort.is_survival ? std::vector<std::string>{"Event", "Censored"} : cohort.classes;
  std::vector<std::vector<int>> groups(names.size());
  for (const int index : sample_indices) {
    const Sample& sample = cohort.samples[index];
    groups[cohort.is_survival ? int{!sample.outcome.has_event} : sample.label].push_back(index);
  }
  json rows;
  for (const auto& [name, group] : std::views::zip(names, groups)) {
    rows.push_back({{"name", name},
                    {"patient_count", cohort.CountPatients(group)},
                    {"sample_count", group.size()}});
  }
  return rows;
}

// Returns the number of test sites that also have training or validation patients.
int64_t CountSharedSites(const Cohort& cohort, const Fold& fold) {
  std::set<int> known_sites = FindSites(cohort, fold[kTraining]);
  known_sites.merge(FindSites(cohort, fold[kValidation]));
  return std::ranges::count_if(FindSites(cohort, fold[kTest]),
                               [&](int site_index) { return known_sites.contains(site_index); });
}

json BuildFoldRows(const Cohort& cohort) {
  json rows;
  for (const Fold& fold : cohort.folds) {
    json row = {{"test_outcomes", CountOutcomes(cohort, fold[kTest])},
                {"test_site_count", FindSites(cohort, fold[kTest]).size()},
                {"shared_site_count", CountSharedSites(cohort, fold)}};
    for (const std::vector<int>& sample_indices : fold) {
      row["partitions"].push_back({{"patient_count", cohort.CountPatients(sample_indices)},
                                   {"sample_count", sample_indices.size()}});
    }
    rows.push_back(std::move(row));
  }
  return rows;
}

void AddMethodsAndModels(const StudyDescription& description, json& data) {
  std::vector<ModelDescription> models;
  data["references"] = json::array();
  for (const MethodDescription& method : description.methods) {
    data["methods"].push_back(
        {{"name", method.name},
         {"parts", absl::StrJoin(method.parts, ", ")},
         {"definition", method.definition},
         {"model_count", method.models.size()},
         {"provenance", method.models.empty() ? "" : method.models[0].provenance}});
    models.append_range(method.models);
    const auto it = std::ranges::find_if(method.models, &ModelDescription::uses_reference);
    if (it != method.models.end())
      data["references"].push_back({{"usage", it->usage}, {"provenance", it->provenance}});
  }
  models.append_range(description.pretrained_models);
  data["models"] = json::array();
  for (const ModelDescription& model : models) {
    data["models"].push_back({{"usage", model.usage},
                              {"name", model.name},
                              {"architecture", model.architecture},
                              {"digest", model.digest},
                              {"provenance", model.provenance}});
  }
}

}  // namespace

json BuildDesignData(const Cohort& cohort, const StudyDescription& description) {
  const CohortOptions& options = description.cohort_options;
  std::vector<int> all_indices(cohort.samples.size());
  std::ranges::iota(all_indices, 0);
  const auto append_percentage = [](std::string* text, double fraction) {
    absl::StrAppend(text, 100 * fraction, "%");
  };
  json data = {
      {"patient_count", cohort.patients.size()},
      {"sample_count", cohort.samples.size()},
      {"site_count", FindSites(cohort, all_indices).size()},
      {"outcomes", CountOutcomes(cohort, all_indices)},
      {"has_split_tables", !options.split_paths.empty()},
      {"is_by_site", options.group_by_site},
      {"has_shared_sites",
       std::ranges::any_of(cohort.folds,
                           [&](const Fold& fold) { return CountSharedSites(cohort, fold) > 0; })},
      {"folds", BuildFoldRows(cohort)},
      {"repeat_count", description.repeat_count},
      {"label_fractions", absl::StrJoin(description.label_fractions, ", ", append_percentage)},
      {"has_partial_labels", std::ranges::min(description.label_fractions) < 1},
      {"selected_classes", absl::StrJoin(options.tables.classes, ", ")},
      {"notes", json::array()},
      {"classifier", description.classifier},
      {"settings", json::array()},
      {"command_words", std::vector<std::string>(absl::StrSplit(description.command_line, ' '))}};
  for (const CohortNote& note : cohort.notes) data["notes"].push_back(note.FormatWithoutNames());
  for (const auto& [name, value] : description.settings)
    data["settings"].push_back({{"name", name}, {"value", value}});
  AddMethodsAndModels(description, data);
  return data;
}

}  // namespace slideaug::trainer
