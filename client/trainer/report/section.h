#pragma once

#include <span>
#include <vector>

#include "client/trainer/cohort/cohort.h"
#include "client/trainer/stats/breakdown.h"
#include "client/trainer/stats/comparison.h"

namespace slideaug::trainer {

// A comparison that the report shows in full, with its results by run and by site.
struct Section {
  const Comparison& comparison;
  std::vector<SubsetResult> runs;
  std::vector<SiteResult> sites;  // Empty if the cohort has no sites.
};

// Returns a section for each comparison outside the low-pass sweep.
std::vector<Section> CreateSections(const Cohort& cohort, std::span<const Comparison> comparisons);

}  // namespace slideaug::trainer
