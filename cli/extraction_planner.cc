#include "cli/extraction_planner.h"

#include <ranges>
#include <vector>

#include "core/base/digest.h"
#include "core/base/file_version.h"
#include "core/base/random.h"
#include "core/io/slides/formats.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;
using BagState = ExtractionManifest::BagState;

constexpr std::string_view kOtherSettingsText =
    "was extracted with different settings, or by another program";

// Omits unreadable images, which are reported when the tiles are read.
absl::StatusOr<std::vector<Path>> ListInputFiles(const TileInput& input) {
  if (input.is_slide()) return ListSlideDataFiles(input.path);
  std::vector<Path> files = input.image_paths;
  std::erase_if(files, [](const Path& file) { return !ValidateReadableFile(file).ok(); });
  return files;
}

// Changes whenever a file is written or replaced, and reads no contents.
absl::StatusOr<std::string> ComputeFilesVersion(std::span<const Path> files) {
  DigestBuilder builder;
  for (const Path& file : files) {
    ABSL_ASSIGN_OR_RETURN(const FileVersion version,
                          AnnotateStatus(file.string(), FileVersion::FromPath(file)));
    builder.AddFields(version.ToString());
  }
  return builder.GetDigest();
}

}  // namespace

Path GetBagPath(const ExtractArgs& args, const TileInput& input) {
  const char* subdirectory = args.format == ExtractionFormat::kClam ? "h5_files" : "";
  return (args.output_directory / subdirectory / input.relative_name) += ".h5";
}

ClamCopy ExtractionPlanner::GetClamCopy(const TileInput& input) const {
  Path path;
  if (args_.format == ExtractionFormat::kClam)
    path = (args_.output_directory / "pt_files" / input.relative_name) += ".pt";
  return {path, GetBagPath(args_, input),
          manifest_.ComputeCommandDigest(input, /*files_version=*/""), writer_};
}

std::vector<int64_t> SelectTileIndices(const ExtractArgs& args, Randomness randomness,
                                       const std::string& default_key, int64_t tile_count) {
  if (randomness.key.empty()) randomness.key = default_key;
  return SampleRandomIndices(
      DeriveRandomKey(randomness.seed.value_or(0), randomness.key, randomness.epoch),
      args.remote.sample_count > 0 ? args.remote.sample_count : tile_count, tile_count);
}

// With --sample, this reads an amount of data that does not grow with the input.
absl::Status ExtractionPlanner::IdentifyFiles(const TileInput& input, std::span<const Path> files,
                                              ExtractionJob& job) const {
  const bool is_sampled = args_.remote.sample_count > 0;
  ABSL_ASSIGN_OR_RETURN(job.default_key, is_sampled && !input.is_slide()
                                             ? DeriveFileKey(SelectKeyImages(input))
                                             : DeriveFileKey(files));
  if (!is_sampled) {
    ABSL_ASSIGN_OR_RETURN(job.files_digest, ComputeFileDigest(files));
    return absl::OkStatus();
  }
  DigestBuilder builder;
  builder.AddFields(job.default_key);
  for (const int64_t index : SelectTileIndices(args_, options_.tiles.randomness, job.default_key,
                                               std::ssize(input.image_paths)))
    builder.AddFields(ComputeFileDigest(input.image_paths[index]).value_or(""));
  job.files_digest = builder.GetDigest();
  return absl::OkStatus();
}

absl::Status ExtractionPlanner::ValidateOverwrite(const Path& bag_path,
                                                  std::string_view difference) const {
  absl::Status status = writer_.ValidateReplaceable(bag_path, /*origin=*/{});
  if (!absl::IsAlreadyExists(status)) return status;
  return absl::AlreadyExistsError(
      absl::StrCat(bag_path.string(), ": the existing bag ", difference,
                   "; pass --overwrite to replace it, or choose another --out"));
}

absl::Status ExtractionPlanner::ValidateExistingBags(std::span<const TileInput> inputs) const {
  for (const TileInput& input : inputs) {
    const Path bag_path = GetBagPath(args_, input);
    if (fs::exists(bag_path) && !manifest_.HasSameSettings(input, bag_path)) {
      ABSL_RETURN_IF_ERROR(ValidateOverwrite(bag_path, kOtherSettingsText));
    }
    ABSL_RETURN_IF_ERROR(GetClamCopy(input).ValidateReplaceable());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ExtractionPlanner::FetchRemoteDigest(const TileInput& input) const {
  // The region is smaller than a tile, so the server only describes the file.
  ServerFile slide{.path = input.path, .tiling = args_.slide.tiling};
  slide.tiling.region = Area{.width = 1, .height = 1};
  slide.tiling.min_tissue = 0;
  const auto ignore_result = [](const v1::Accepted& /*accepted*/, const EmbeddedTile& /*tile*/) {
    return absl::OkStatus();
  };
  ABSL_ASSIGN_OR_RETURN(const v1::Accepted accepted,
                        client_.EmbedSlide(slide, options_, ignore_result));
  return accepted.contents().identity();
}

absl::StatusOr<std::optional<ExtractionJob>> ExtractionPlanner::PlanJob(const TileInput& input) {
  const Path bag_path = GetBagPath(args_, input);
  ExtractionJob job;
  if (!args_.remote.enabled) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Path> files, ListInputFiles(input));
    ABSL_ASSIGN_OR_RETURN(job.files_version, ComputeFilesVersion(files));
    // Resuming a cohort then does not read the slides that are finished.
    if (OutputWriter::HasRecord(bag_path, manifest_.ComputeCommandDigest(input, job.files_version)))
      return std::nullopt;
    ABSL_RETURN_IF_ERROR(IdentifyFiles(input, files, job));
  }
  if (fs::exists(bag_path)) {
    ABSL_ASSIGN_OR_RETURN(const std::string files_digest,
                          args_.remote.enabled ? FetchRemoteDigest(input) : job.files_digest);
    const BagState state = manifest_.GetBagState(input, files_digest, bag_path);
    if (state == BagState::kPresumedUpToDate) ++presumed_up_to_date_count_;
    if (state == BagState::kUpToDate || state == BagState::kPresumedUpToDate) return std::nullopt;
    if (state != BagState::kOutdated) {
      const std::string other_input_text =
          absl::StrCat("is from an input other than '", input.path.string(), "'");
      ABSL_RETURN_IF_ERROR(ValidateOverwrite(
          bag_path, state == BagState::kOtherInput ? other_input_text : kOtherSettingsText));
    }
    job.replaces_bag = true;
  }
  return job;
}

absl::StatusOr<OutputOrigin> ExtractionPlanner::CreateOrigin(const TileInput& input,
                                                             const ExtractionJob& job,
                                                             bool is_complete) const {
  OutputOrigin origin{.has_matching_metadata = [matches = job.replaces_bag](const Path& /*path*/) {
    return matches;
  }};
  if (args_.remote.enabled) return origin;
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> files, ListInputFiles(input));
  ABSL_ASSIGN_OR_RETURN(const std::string files_version, ComputeFilesVersion(files));
  if (files_version != job.files_version) {
    return absl::AbortedError(input.path.string() +
                              ": the input changed while it was read; run the command again");
  }
  if (is_complete) origin.command_digest = manifest_.ComputeCommandDigest(input, files_version);
  return origin;
}

}  // namespace slideaug
