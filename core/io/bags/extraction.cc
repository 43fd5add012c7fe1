#include "core/io/bags/extraction.h"

#include <map>
#include <ranges>

#include "absl/strings/str_join.h"
#include "core/api/encoder_table.h"
#include "core/io/bags/hdf5_arrays.h"
#include "core/io/bags/hdf5_bag.h"

namespace slideaug {
namespace {

constexpr const char* kManifestAttribute = "recipe";

// Gives the file the names that STAMP reads. Without `features`, CLAM and Trident reject the file
// instead of taking its coordinates for pixels.
void RenameForStamp(const std::string& encoder, HighFive::Group& root) {
  root.rename("features", "feats");
  const EncoderEntry* entry = FindEncoderEntry(encoder);
  const bool has_stamp_name = entry && entry->name == encoder && !entry->stamp_name.empty();
  // Without the prefix, STAMP would take virchow2, for example, for its own variant.
  root.createAttribute("extractor",
                       has_stamp_name ? std::string(entry->stamp_name) : "slideaug:" + encoder);
  root.createAttribute("feat_type", std::string("tile"));
}

absl::Status WriteHdf5File(const ExtractedBag& bag, const Path& path) {
  const HighFive::SilenceHDF5 silence_hdf5;
  ABSL_RETURN_IF_ERROR(
      WriteHdf5Bag({.features = bag.views.at(0).features, .encoder = bag.encoder}, path));
  HighFive::File file = OpenHdf5File(path, HighFive::File::ReadWrite);
  HighFive::Group root = file.getGroup("/");
  root.createAttribute(kBagVersionAttribute, kBagFormatVersion);
  root.createAttribute(kManifestAttribute, bag.manifest);
  if (bag.format == ExtractionFormat::kStamp) RenameForStamp(bag.encoder, root);
  if (bag.grid) {
    ABSL_RETURN_IF_ERROR(WriteCoords(*bag.grid, bag.level, bag.format, root));
  }
  if (!bag.tile_file_names.empty()) root.createDataSet("tiles", bag.tile_file_names);

  std::map<View, int> occurrence_counts;
  for (const auto& [view, features, parameters] : std::span(bag.views).subspan(1)) {
    const int occurrence = ++occurrence_counts[view];
    HighFive::Group group = root.createGroup(absl::StrCat(
        "views/", view.GetShortName(), occurrence > 1 ? absl::StrCat("-", occurrence) : ""));
    group.createAttribute("view", view.text());
    ABSL_RETURN_IF_ERROR(CreateDataset(group, "features", features).status());
    ABSL_ASSIGN_OR_RETURN(HighFive::DataSet parameter_dataset,
                          CreateDataset(group, "parameters", parameters));
    parameter_dataset.createAttribute(
        "names",
        absl::StrJoin(view.parameters() | std::views::transform(&ViewParameter::name), " "));
  }
  file.flush();
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteExtractedBag(const ExtractedBag& bag, const Path& path) {
  return WriteAtomically(
      path, [&](const Path& temporary_path) { return WriteHdf5File(bag, temporary_path); });
}

absl::StatusOr<std::string> ReadExtractionManifest(const Path& path) {
  return ReadRootGroup(path, [](const HighFive::Group& root) -> absl::StatusOr<std::string> {
    return ReadStringAttribute(root, kManifestAttribute);
  });
}

}  // namespace slideaug
