#include "core/io/bags/bag.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "core/api/encoder_names.h"
#include "core/io/bags/csv_bag.h"
#include "core/io/bags/hdf5_bag.h"
#include "core/io/bags/npy.h"
#include "core/io/bags/torch_bag.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

enum class BagFormat : uint8_t { kUnknown, kHdf5, kTorch, kNpy, kCsv };

BagFormat GetBagFormat(const Path& path) {
  const std::string extension = GetExtension(path);
  if (extension == ".h5" || extension == ".hdf5") return BagFormat::kHdf5;
  if (extension == ".pt" || extension == ".pth") return BagFormat::kTorch;
  if (extension == ".csv") return BagFormat::kCsv;
  return extension == ".npy" ? BagFormat::kNpy : BagFormat::kUnknown;
}

absl::StatusOr<Bag> ReadBagInFormat(const Path& path, BagFormat format,
                                    ExternalFileAccess external_access) {
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader file, RandomAccessReader::FromFile(path));
  if (format == BagFormat::kHdf5) return ReadHdf5Bag(path, external_access);
  if (format == BagFormat::kTorch) return ReadTorchBag(path, external_access);
  ABSL_ASSIGN_OR_RETURN(StoredArray features,
                        format == BagFormat::kCsv ? ParseCsvBag(file) : ParseNpy(file));
  return Bag{.features = std::move(features)};
}

absl::Status ValidateFeatures(const StoredArray& features) {
  constexpr int64_t kMaxWidth = 1 << 20;
  const std::vector<int64_t>& shape = features.shape;
  if (!IsFloat(features.dtype)) {
    return MakeInvalidArgumentError("features must be floating-point; got ",
                                    Info(features.dtype).name);
  }
  if (shape.empty() || shape.size() > 3 || (shape.size() == 3 && shape[0] != 1) ||
      features.width() > kMaxWidth) {
    return MakeInvalidArgumentError(
        "features must have shape (rows, width) with a width of at most ", kMaxWidth,
        "; got shape (", absl::StrJoin(shape, ", "), ")");
  }
  return absl::OkStatus();
}

// Makes later reads from `reader` fail if the bag's file has changed, and name it in their errors.
void BindToSourceFile(RandomAccessReader& reader, const Bag& bag) {
  reader = RandomAccessReader(
      reader.size(), [checked_reader = reader.WithVersionCheck(bag.source_path, bag.source_version),
                      path = bag.source_path](int64_t offset, std::span<char> output) {
        return AnnotateStatus(path.native(), checked_reader.ReadInto(offset, output));
      });
}

absl::Status WriteBagInFormat(Bag bag, BagFormat format, const Path& path) {
  if (format != BagFormat::kTorch && bag.features.dtype == DType::kBFloat16) {
    // NumPy and h5py have no bfloat16. The conversion to float32 is exact.
    bag.features =
        MapRows(bag.features, DType::kFloat32, bag.width(),
                [](int64_t /*row_index*/, std::string_view input, char* output) {
                  std::memcpy(output, ToFloats(DType::kBFloat16, input).data(), 2 * input.size());
                });
  }
  if (GetBagFormat(bag.source_path) != format) bag.source_path.clear();
  if (format == BagFormat::kHdf5) return WriteHdf5Bag(bag, path);
  if (format == BagFormat::kTorch) return WriteTorchBag(bag, path);
  return format == BagFormat::kCsv ? WriteCsvBag(bag.features, bag.source_path, path)
                                   : WriteNpy(bag.features, path);
}

// Returns why `file` is not listed as a bag of `root_directory`, or an empty string if it is.
std::string_view FindSkipReason(const Path& file, const Path& root_directory,
                                ClamCopies clam_copies) {
  const BagFormat format = GetBagFormat(file);
  if (format == BagFormat::kCsv && !IsCsvBag(file))
    return "not a bag, which starts with numbers or with a header such as 0,1,2 or f0,f1,f2";
  const Path relative_path = file.lexically_relative(root_directory);
  Path directory = root_directory;
  for (const Path& name : relative_path.parent_path()) {
    directory /= name;
    if (format == BagFormat::kHdf5 && name == "patches" && IsCoordsFile(file))
      return "it has tile coordinates but no features";
    if (name.native().starts_with("slide_features_") && fs::exists(directory / "../patches"))
      return "Trident's slide features are not a bag of tiles";
    if (format == BagFormat::kTorch && name == "pt_files" && clam_copies == ClamCopies::kSkipped &&
        fs::exists(directory.parent_path() / "h5_files" /
                   file.lexically_relative(directory).replace_extension(".h5")))
      return "h5_files has the bag of the same slide";
  }
  return "";
}

}  // namespace

bool HasHdf5Extension(const Path& path) { return GetBagFormat(path) == BagFormat::kHdf5; }

absl::Status ValidateBagExtension(const Path& path) {
  if (GetBagFormat(path) != BagFormat::kUnknown) return absl::OkStatus();
  return MakeInvalidArgumentError(path.string(), ": a bag's extension must be one of ",
                                  absl::StrJoin(kBagExtensions, ", "));
}

absl::StatusOr<std::string> FindFeatureArrayName(const std::vector<std::string>& array_names) {
  constexpr size_t kMaxReportedNameCount = 8;
  for (const std::string_view candidate : {"", "features", "feats", "patch_embeddings"}) {
    for (const std::string& name : array_names) {
      if (absl::AsciiStrToLower(name) == candidate) return name;
    }
  }
  if (array_names.empty()) return MakeInvalidArgumentError("contains no arrays");
  const std::span reported_names =
      std::span(array_names).first(std::min(array_names.size(), kMaxReportedNameCount));
  return MakeInvalidArgumentError(
      "contains no features, only ", absl::StrJoin(reported_names, ", "),
      reported_names.size() < array_names.size() ? ", ..." : "",
      "; expected an array named features, feats or patch_embeddings",
      array_names == std::vector<std::string>{"coords"}
          ? ", which `extract --coords` computes from this file and its slide"
          : "");
}

absl::StatusOr<Bag> ReadBag(const Path& path, ExternalFileAccess external_access) {
  ABSL_RETURN_IF_ERROR(ValidateBagExtension(path));
  const auto read_bag = [&]() -> absl::StatusOr<Bag> {
    ABSL_ASSIGN_OR_RETURN(const FileVersion version, FileVersion::FromPath(path));
    absl::StatusOr<Bag> bag = ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, [&] {
      return ReadBagInFormat(path, GetBagFormat(path), external_access);
    });
    // Checked first, because a change would be the cause of a parse error.
    ABSL_RETURN_IF_ERROR(version.ValidateUnchanged(path));
    ABSL_RETURN_IF_ERROR(bag.status());
    ABSL_RETURN_IF_ERROR(ValidateFeatures(bag->features));
    bag->source_path = path;
    bag->source_version = version;
    BindToSourceFile(bag->features.bytes, *bag);
    for (StoredView& view : bag->views) {
      BindToSourceFile(view.features.bytes, *bag);
      BindToSourceFile(view.parameters.bytes, *bag);
    }
    return bag;
  };
  return AnnotateStatus(path.string(), read_bag());
}

absl::Status WriteBag(const Bag& bag, const Path& path) {
  ABSL_RETURN_IF_ERROR(ValidateBagExtension(path));
  const BagFormat format = GetBagFormat(path);
  const bool copies_source = GetBagFormat(bag.source_path) == format;
  if (copies_source && format == BagFormat::kTorch) {
    ABSL_RETURN_IF_ERROR(CopySidecarFiles(bag.source_path, path));
  }
  return WriteAtomically(path, [&](const Path& temporary_path) -> absl::Status {
    absl::Status status = ConvertExceptionsToStatus(absl::StatusCode::kFailedPrecondition, [&] {
      return WriteBagInFormat(bag, format, temporary_path);
    });
    if (copies_source) {
      ABSL_RETURN_IF_ERROR(AnnotateStatus(bag.source_path.string(),
                                          bag.source_version.ValidateUnchanged(bag.source_path)));
    }
    return status;
  });
}

absl::Status ValidateFeatureCompatibility(int64_t width, const std::string& encoder,
                                          int64_t expected_width,
                                          const std::string& expected_encoder) {
  if (width != expected_width)
    return MakeInvalidArgumentError("has ", width, " features per row, but earlier bags have ",
                                    expected_width);
  if (encoder.empty() || expected_encoder.empty() || CanNameSameEncoder(encoder, expected_encoder))
    return absl::OkStatus();
  return MakeInvalidArgumentError("is from the encoder '", encoder,
                                  "', but earlier bags are from '", expected_encoder, "'");
}

absl::StatusOr<FileListing> ListBags(const Path& path, ClamCopies clam_copies) {
  ABSL_ASSIGN_OR_RETURN(FileListing listing, ListDirectory(path, kBagExtensions));
  std::erase_if(listing.skipped_files,
                [](const SkippedFile& file) { return IsSidecarFile(file.path); });
  for (Path& file : std::exchange(listing.paths, {})) {
    const std::string_view reason = file == path ? "" : FindSkipReason(file, path, clam_copies);
    if (reason.empty()) {
      listing.paths.push_back(std::move(file));
    } else {
      listing.skipped_files.push_back({std::move(file), std::string(reason)});
    }
  }
  if (!listing.paths.empty()) return listing;
  return absl::NotFoundError(
      absl::StrCat(path.string(), ": directory contains tables but no bags; ",
                   absl::StripTrailingAsciiWhitespace(listing.DescribeSkippedFiles())));
}

}  // namespace slideaug
