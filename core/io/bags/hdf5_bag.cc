#include "core/io/bags/hdf5_bag.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/io/bags/extraction.h"
#include "core/io/bags/hdf5_arrays.h"

namespace slideaug {
namespace {

absl::Status ReadViews(const HighFive::Group& root, Bag& bag) {
  if (!root.hasAttribute(kBagVersionAttribute)) return absl::OkStatus();
  if (const auto version = root.getAttribute(kBagVersionAttribute).read<int>();
      version > kBagFormatVersion) {
    return MakeInvalidArgumentError("format version must be at most ", kBagFormatVersion, "; got ",
                                    version, "; upgrade slideaug");
  }
  if (!root.exist("views")) return absl::OkStatus();
  for (const std::string& name : root.getGroup("views").listObjectNames()) {
    const HighFive::Group group = root.getGroup("views/" + name);
    StoredView& view = bag.views.emplace_back();
    ABSL_ASSIGN_OR_RETURN(view.view, FindView(ReadStringAttribute(group, "view")));
    ABSL_ASSIGN_OR_RETURN(view.features, OpenDatasetAsArray(group, "features"));
    if (view.features.shape != bag.features.shape || !IsFloat(view.features.dtype)) {
      return MakeInvalidArgumentError("view '", name, "' must be a floating-point array of shape (",
                                      absl::StrJoin(bag.features.shape, ", "), "); got ",
                                      Info(view.features.dtype).name, " of shape (",
                                      absl::StrJoin(view.features.shape, ", "), ")");
    }
    if (!group.exist("parameters")) continue;
    ABSL_ASSIGN_OR_RETURN(view.parameters, OpenDatasetAsArray(group, "parameters"));
  }
  return absl::OkStatus();
}

absl::Status WriteModifiedCopy(const Bag& bag, const Path& path) {
  std::filesystem::copy_file(bag.source_path, path);
  std::filesystem::permissions(path, std::filesystem::perms::owner_write,
                               std::filesystem::perm_options::add);
  HighFive::File file = OpenHdf5File(path, HighFive::File::ReadWrite);
  const HighFive::Group root = file.getGroup("/");
  // Writing through a link or an external dataset would modify files other than `path`.
  if (!IsSelfContained(root, bag.source_array_name))
    return MakeInvalidArgumentError(
        bag.source_path.string(),
        " stores its features as a link or an external dataset; write .pt or .npy instead");
  HighFive::DataSet features = OpenDatasetWithChunkCache(root, bag.source_array_name);
  if (!std::ranges::equal(features.getDimensions(), bag.features.shape,
                          [](size_t a, int64_t b) { return std::cmp_equal(a, b); })) {
    return MakeInvalidArgumentError(bag.source_path.string(),
                                    " changed after it was read: expected shape (",
                                    absl::StrJoin(bag.features.shape, ", "), "); got (",
                                    absl::StrJoin(features.getDimensions(), ", "), ")");
  }
  ABSL_RETURN_IF_ERROR(WriteDataset(features, bag.features));
  file.flush();
  return absl::OkStatus();
}

}  // namespace

bool IsCoordsFile(const Path& path) {
  const auto has_only_coords = [](const HighFive::Group& root) -> absl::StatusOr<bool> {
    return root.exist("coords") && !FindFeatureArrayName(root.listObjectNames()).ok();
  };
  return ReadRootGroup(path, has_only_coords).value_or(false);
}

absl::StatusOr<Bag> ReadHdf5Bag(const Path& path, ExternalFileAccess external_access) {
  const HighFive::SilenceHDF5 silence_hdf5;
  ABSL_ASSIGN_OR_RETURN(const HighFive::File file, OpenHdf5File(path));
  const HighFive::Group root = file.getGroup("/");
  const auto open_array = [&](const std::string& name) -> absl::StatusOr<StoredArray> {
    if (external_access == ExternalFileAccess::kDenied && !IsSelfContained(root, name))
      return absl::PermissionDeniedError(
          name + " is a link or an external dataset, whose data may be in another file");
    return OpenDatasetAsArray(root, name);
  };
  Bag bag;
  const std::vector<std::string> names = root.listObjectNames();
  ABSL_ASSIGN_OR_RETURN(bag.source_array_name, FindFeatureArrayName(names));
  ABSL_ASSIGN_OR_RETURN(bag.features, open_array(bag.source_array_name));
  if (std::ranges::contains(names, "coords")) {
    constexpr int64_t kMaxCoordsBytes = 1 << 28;
    ABSL_ASSIGN_OR_RETURN(const StoredArray coords, open_array("coords"));
    if (coords.bytes.size() > kMaxCoordsBytes) {
      return MakeInvalidArgumentError("coords must be at most ", kMaxCoordsBytes, " bytes; got ",
                                      coords.bytes.size());
    }
    ABSL_ASSIGN_OR_RETURN(bag.coords, coords.Load());
  }
  bag.encoder = ReadStringAttribute(root.getDataSet(bag.source_array_name), "encoder");  // Trident
  if (bag.encoder == "None") bag.encoder.clear();  // Trident's text for an unnamed encoder.
  if (bag.encoder.empty()) bag.encoder = ReadStringAttribute(root, "extractor");  // STAMP
  if (external_access == ExternalFileAccess::kAllowed) {
    ABSL_RETURN_IF_ERROR(ReadViews(root, bag));
  }
  return bag;
}

absl::Status WriteHdf5Bag(const Bag& bag, const Path& path) {
  const HighFive::SilenceHDF5 silence_hdf5;
  if (!bag.source_path.empty()) return WriteModifiedCopy(bag, path);
  HighFive::File file = OpenHdf5File(path, HighFive::File::Truncate);
  HighFive::Group root = file.getGroup("/");
  ABSL_ASSIGN_OR_RETURN(HighFive::DataSet features, CreateDataset(root, "features", bag.features));
  if (!bag.encoder.empty()) features.createAttribute("encoder", bag.encoder);
  if (bag.coords) {
    ABSL_RETURN_IF_ERROR(
        CreateDataset(root, "coords", StoredArray::FromArray(*bag.coords)).status());
  }
  file.flush();
  return absl::OkStatus();
}

}  // namespace slideaug
