#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/files.h"
#include "core/base/status.h"
#include "core/io/tables/columns.h"

namespace slideaug {

// The strings are canonical, so equivalent spellings in the table compare equal.
struct BagSite {
  Path path;
  std::string site;
  // The cohort and class within which sites are compared. Empty if the table has neither.
  std::string group;
  std::string patient;
};

struct BagSites {
  std::vector<BagSite> bags;  // The bags that the tables list with a site, sorted by path.
  bool has_site_column = false;
  std::string notes;  // Complete lines about the bags and rows that are not used.
};

// Joins label tables with the bags under `bags_root`. The tables need no labels, and may list other
// slides too. If they have a site column, fails unless at least one bag has a site.
absl::StatusOr<BagSites> ReadBagSites(const Path& bags_root, std::span<const Path> label_paths,
                                      const ColumnOverrides& overrides = {});

// Returns the element of a denoiser's `training_bags` that identifies a TCGA patient, with which
// the trainer detects other slides of a test patient. Returns "" for any other ID, which may be
// confidential and need not be unique across cohorts.
std::string GetPatientFingerprint(std::string_view patient);

// The element of `training_bags` for a model that was trained on unspecified TCGA patients.
inline constexpr std::string_view kAnyTcgaPatientFingerprint = "patient:TCGA";

// Returns the element of `training_bags` that identifies a slide whose complete bag is unknown: a
// hash of the file name without extensions, which a slide shares with its bags.
std::string GetSlideNameFingerprint(const Path& path);

}  // namespace slideaug
