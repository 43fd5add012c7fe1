#include "core/io/tables/bag_sites.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "core/base/digest.h"
#include "core/io/bags/bag.h"
#include "core/io/tables/barcode.h"
#include "core/io/tables/cell_text.h"
#include "core/io/tables/file_index.h"
#include "core/io/tables/labels.h"
#include "core/io/tables/name_list.h"
#include "core/io/tables/record_matcher.h"

namespace slideaug {

namespace {

std::string GetGroup(const LabelRecord& record) {
  if (record.cohort.empty() && record.label.empty()) return "";
  return absl::StrCat(CanonicalizeValue(record.cohort), "\t", CanonicalizeValue(record.label));
}

}  // namespace

std::string GetPatientFingerprint(std::string_view patient) {
  const std::string barcode = ExtractTcgaCaseBarcode(CanonicalizeValue(patient) + "-");
  return barcode.empty() ? "" : "patient:" + barcode;
}

std::string GetSlideNameFingerprint(const Path& path) {
  return "name:" + ComputeDigest(CanonicalizeValue(StripExtensions(path.filename().string())));
}

absl::StatusOr<BagSites> ReadBagSites(const Path& bags_root, std::span<const Path> label_paths,
                                      const ColumnOverrides& overrides) {
  if (label_paths.empty()) return BagSites();
  const std::string table_name = label_paths[0];
  ABSL_ASSIGN_OR_RETURN(const LabelTables tables,
                        ReadLabelTables(label_paths, {.column_overrides = overrides}));
  ABSL_RETURN_IF_ERROR(
      AnnotateStatus(table_name, ValidateColumnOverrides(overrides, tables.column_names)));
  BagSites sites{.has_site_column = std::ranges::any_of(
                     tables.column_names,
                     [&](const std::string& name) { return IsSiteColumn(name, overrides); })};
  if (!sites.has_site_column) return sites;

  ABSL_ASSIGN_OR_RETURN(const FileListing listing, ListBags(bags_root));
  RecordMatcher matcher(bags_root, listing.paths, /*match_directories=*/false);
  std::set<std::string> unmatched_ids;
  for (const LabelRecord& record : tables.records) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Path> files, matcher.AttachRecord(record));
    if (files.empty()) unmatched_ids.insert(record.id.empty() ? record.location : record.id);
  }
  std::set<std::string> ids_without_site;
  for (const auto& [path, record] : matcher.records_by_file()) {
    if (record.site.empty()) {
      ids_without_site.insert(record.id);
      continue;
    }
    sites.bags.push_back({.path = path,
                          .site = CanonicalizeValue(record.site),
                          .group = GetGroup(record),
                          .patient = CanonicalizeValue(ResolvePatient(path, record))});
  }
  std::set<std::string> unlisted_names;
  for (const Path& path : listing.paths) {
    if (!matcher.records_by_file().contains(path)) unlisted_names.insert(path.filename());
  }
  const auto add_note = [&](const std::set<std::string>& names, std::string_view description) {
    if (names.empty()) return;
    absl::StrAppend(&sites.notes, table_name, ": ", names.size(), " ", description, " (",
                    FormatNameList(names), ")\n");
  };
  add_note(unmatched_ids, "listed slides have no bag in " + bags_root.string());
  add_note(ids_without_site, "listed slides have no site");
  add_note(unlisted_names, "bags are not listed");
  if (!sites.bags.empty()) return sites;
  return MakeInvalidArgumentError(sites.notes, table_name, ": no row has both a site and a bag in ",
                                  bags_root.string(),
                                  "; the slide IDs must match the file names of the bags");
}

}  // namespace slideaug
