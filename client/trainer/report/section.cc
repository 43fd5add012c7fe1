#include "client/trainer/report/section.h"

#include <set>

#include "client/trainer/report/report.h"

namespace slideaug::trainer {

namespace {

std::vector<int> ListPatientSites(const Cohort& cohort) {
  std::vector<std::set<int>> site_sets(cohort.patients.size());
  for (const Sample& sample : cohort.samples) {
    if (!cohort.sites[sample.site_index].empty())
      site_sets[sample.patient_index].insert(sample.site_index);
  }
  std::vector<int> site_indices;
  site_indices.reserve(site_sets.size());
  for (const std::set<int>& sites : site_sets)
    site_indices.push_back(sites.size() == 1 ? *sites.begin() : kNoSingleSite);
  return site_indices;
}

}  // namespace

std::vector<Section> CreateSections(const Cohort& cohort, std::span<const Comparison> comparisons) {
  const std::vector<int> patient_sites = ListPatientSites(cohort);
  std::vector<Section> sections;
  for (const Comparison& comparison : comparisons) {
    if (comparison.test_set.starts_with(kLowPassPrefix)) continue;
    Section& section = sections.emplace_back(comparison, SummarizeRuns(comparison.runs_by_method));
    if (cohort.HasSites()) section.sites = SummarizeSites(comparison.runs_by_method, patient_sites);
  }
  return sections;
}

}  // namespace slideaug::trainer
