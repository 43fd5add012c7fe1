#include "core/io/bags/torch_bag.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/io/bags/npy.h"
#include "core/io/weights/torch_file.h"
#include "core/io/weights/zip.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

// Slideflow's sidecar files: the coordinates of one bag, and the configuration of its directory.
constexpr std::string_view kIndexExtension = ".index.npz";
constexpr std::string_view kConfigFileName = "bags_config.json";

Path GetIndexPath(Path bag_path) { return bag_path.replace_extension(kIndexExtension); }
Path GetConfigPath(Path bag_path) { return bag_path.replace_filename(kConfigFileName); }

absl::StatusOr<Array> ReadIndexCoords(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const ZipReader zip, ZipReader::Open(path));
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader entry, zip.OpenEntry("arr_0.npy"));
  ABSL_ASSIGN_OR_RETURN(const StoredArray coords, ParseNpy(entry));
  return coords.Load();
}

absl::StatusOr<std::string> ReadEncoderName(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  return ConvertExceptionsToStatus(
      absl::StatusCode::kInvalidArgument, [&]() -> absl::StatusOr<std::string> {
        const auto config = nlohmann::json::parse(text);
        const std::string class_name = config.value("/extractor/class"_json_pointer, "");
        return config.value("/extractor/kwargs/model_name"_json_pointer,
                            class_name.substr(class_name.rfind('.') + 1));
      });
}

// Detects AugDiff's layout, in which the first two columns are coordinates. Every encoder's width
// is a multiple of 8, so this requires a width of 8k + 2 and integer values in both columns.
absl::Status SplitInlineCoords(Bag& bag) {
  const StoredArray combined = bag.features;
  if (combined.shape.size() != 2 || !IsFloat(combined.dtype) || combined.width() % 8 != 2 ||
      combined.width() == 2)
    return absl::OkStatus();
  const int64_t coords_bytes = int64_t{2} * Info(combined.dtype).size;
  Array coords{.dtype = combined.dtype, .shape = {combined.row_count(), 2}};
  ABSL_RETURN_IF_ERROR(
      combined.bytes.ForEachBlock(combined.row_bytes(), [&](std::string_view rows) {
        for (size_t offset = 0; offset < rows.size(); offset += combined.row_bytes())
          coords.bytes += rows.substr(offset, coords_bytes);
        return absl::OkStatus();
      }));
  if (!std::ranges::all_of(ToFloats(combined.dtype, coords.bytes),
                           [](float value) { return value == std::floor(value); }))
    return absl::OkStatus();
  bag.coords = std::move(coords);
  bag.has_inline_coords = true;
  bag.features =
      MapRows(combined, combined.dtype, combined.width() - 2,
              [coords_bytes](int64_t /*row_index*/, std::string_view input, char* output) {
                input.copy(output, input.size(), coords_bytes);
              });
  return absl::OkStatus();
}

StoredArray PrependCoords(const StoredArray& features, const Array& coords) {
  const int64_t coords_bytes = int64_t{2} * Info(features.dtype).size;
  return MapRows(features, features.dtype, features.width() + 2,
                 [&coords, coords_bytes](int64_t row_index, std::string_view input, char* output) {
                   input.copy(
                       output + coords.bytes.copy(output, coords_bytes, row_index * coords_bytes),
                       input.size());
                 });
}

}  // namespace

absl::StatusOr<Bag> ReadTorchBag(const Path& path, ExternalFileAccess external_access) {
  ABSL_ASSIGN_OR_RETURN(const TorchFile file, TorchFile::Open(path));
  Bag bag;
  ABSL_ASSIGN_OR_RETURN(bag.source_array_name, FindFeatureArrayName(file.ListArrayNames()));
  ABSL_ASSIGN_OR_RETURN(bag.features, file.OpenArray(bag.source_array_name));
  const bool may_read_sidecars = external_access == ExternalFileAccess::kAllowed;
  if (std::ranges::contains(file.ListArrayNames(), "coords")) {
    ABSL_ASSIGN_OR_RETURN(bag.coords, file.ReadArray("coords"));
  } else if (may_read_sidecars && fs::exists(GetIndexPath(path))) {
    ABSL_ASSIGN_OR_RETURN(bag.coords, AnnotateStatus(GetIndexPath(path).filename().string(),
                                                     ReadIndexCoords(GetIndexPath(path))));
  } else {
    ABSL_RETURN_IF_ERROR(SplitInlineCoords(bag));
  }
  if (may_read_sidecars && fs::exists(GetConfigPath(path))) {
    ABSL_ASSIGN_OR_RETURN(bag.encoder,
                          AnnotateStatus(kConfigFileName, ReadEncoderName(GetConfigPath(path))));
  }
  return bag;
}

absl::Status WriteTorchBag(const Bag& bag, const Path& path) {
  if (bag.source_path.empty()) return TorchFile::SaveTensor(bag.features, path);
  ABSL_ASSIGN_OR_RETURN(const TorchFile source, TorchFile::Open(bag.source_path));
  return source.SaveWithReplacedArray(
      bag.source_array_name,
      bag.coords && bag.has_inline_coords ? PrependCoords(bag.features, *bag.coords) : bag.features,
      path);
}

bool IsSidecarFile(const Path& path) {
  return path.native().ends_with(kIndexExtension) || path.filename() == kConfigFileName;
}

absl::Status CopySidecarFiles(const Path& source_path, const Path& destination_path) {
  for (const auto get_sidecar_path : {GetIndexPath, GetConfigPath}) {
    if (!fs::exists(get_sidecar_path(source_path))) continue;
    ABSL_ASSIGN_OR_RETURN(
        const RandomAccessReader bytes,
        AnnotateStatus(get_sidecar_path(source_path).string(),
                       RandomAccessReader::FromFile(get_sidecar_path(source_path))));
    ABSL_RETURN_IF_ERROR(WriteAtomically(
        get_sidecar_path(destination_path),
        [&](const Path& temporary_path) { return bytes.WriteToFile(temporary_path); }));
  }
  return absl::OkStatus();
}

}  // namespace slideaug
