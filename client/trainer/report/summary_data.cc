#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/trainer/report/page_data.h"
#include "client/trainer/report/result_formatting.h"

namespace slideaug::trainer {

namespace {

using nlohmann::json;

// Lists the methods that get `verdict` in any section, as in "noise (in 1 of 2 comparisons)".
std::string ListMethodsWithVerdict(std::span<const Section> sections, PageVerdict verdict) {
  std::vector<std::string> items;
  for (size_t index = 1; index < sections[0].comparison.methods.size(); ++index) {
    const int64_t count = std::ranges::count(sections, verdict, [&](const Section& section) {
      return GetPageVerdict(*section.comparison.methods[index].difference);
    });
    if (count == 0) continue;
    items.push_back(sections[0].comparison.methods[index].method);
    if (sections.size() > 1)
      absl::StrAppend(&items.back(), " (in ", count, " of ", sections.size(), " comparisons)");
  }
  return absl::StrJoin(items, ", ");
}

bool HasOneClassPerSite(const Section& section) {
  return section.sites.size() > 1 && std::ranges::all_of(section.sites, [](const SiteResult& site) {
           return std::ranges::count_if(site.result.class_patient_counts,
                                        [](int count) { return count > 0; }) == 1;
         });
}

}  // namespace

json BuildSummaryData(std::span<const Section> sections) {
  using enum PageVerdict;
  return {{"better", ListMethodsWithVerdict(sections, kBetter)},
          {"worse", ListMethodsWithVerdict(sections, kWorse)},
          {"possibly_better", ListMethodsWithVerdict(sections, kPossiblyBetter)},
          {"possibly_worse", ListMethodsWithVerdict(sections, kPossiblyWorse)},
          {"has_one_run", sections[0].comparison.run_count == 1},
          {"has_one_class_per_site", HasOneClassPerSite(sections[0])}};
}

}  // namespace slideaug::trainer
