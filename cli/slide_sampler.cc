#include "cli/slide_sampler.h"

#include <algorithm>
#include <iostream>
#include <ranges>
#include <set>

#include "absl/strings/str_format.h"
#include "cli/extract.h"
#include "cli/extraction_planner.h"
#include "cli/feature_check.h"
#include "cli/input_listing.h"
#include "cli/sampling_defaults.h"
#include "core/api/encoder_names.h"
#include "core/base/arithmetic.h"
#include "core/base/digest.h"
#include "core/base/parallel.h"
#include "core/base/random.h"
#include "core/base/staging_directory.h"
#include "core/io/bags/bag_identity.h"
#include "core/io/slides/formats.h"
#include "core/io/tables/bag_sites.h"
#include "core/io/tables/name_list.h"
#include "core/runtime/device.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxCheckedSlideCount = 8;
// One slide has few tiles and no control view of its own, so its limit is higher by this factor.
constexpr double kSlideErrorFactor = 1.5;

absl::Status ValidateViewNames(const std::vector<std::string>& view_names) {
  ABSL_ASSIGN_OR_RETURN(std::vector<View> views, FindViews(view_names));
  std::erase(views, View::kOriginal);
  if (!views.empty()) return absl::OkStatus();
  return MakeInvalidArgumentError("--views must name a view other than original, such as ",
                                  kDefaultSampleViews);
}

// Returns an empty list if `path` does not exist. A model on the hub has an empty path.
std::vector<Path> ListExistingFiles(const Path& path) {
  if (fs::is_regular_file(path)) return {path};
  std::set<Path> files;
  std::error_code ignored_error;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, ignored_error)) {
    if (entry.is_regular_file()) files.insert(entry.path());
  }
  return {std::from_range, files};
}

}  // namespace

absl::Status RejectSamplingFlags(const SamplingArgs& args, const GivenFlags& given_flags,
                                 std::string_view condition) {
  return given_flags.RejectFlags(
      std::vector<std::string_view>(std::from_range, std::views::keys(args.flag_values)),
      condition);
}

absl::StatusOr<SlideSampler> SlideSampler::Create(SamplingArgs args,
                                                  std::span<const Path> bag_paths) {
  SlideSampler sampler;
  SamplingArgs& sampling = sampler.args_ = std::move(args);
  ExtractArgs& extraction = sampling.extraction;
  if (extraction.view_names.empty()) extraction.view_names = {kDefaultSampleViews};
  ABSL_RETURN_IF_ERROR(ValidateViewNames(extraction.view_names));
  extraction.overwrite = true;  // Only this class writes to the directories of the samples.

  ExistingBags& existing = sampler.existing_;
  ABSL_ASSIGN_OR_RETURN(existing.inputs, FindTileInputs(extraction.input_path));
  std::vector<Path> existing_bag_paths(std::from_range, bag_paths);
  if (bag_paths.empty() && !sampling.existing_bags_path.empty()) {
    ABSL_ASSIGN_OR_RETURN(existing_bag_paths,
                          ReportSkippedFiles(ListBags(sampling.existing_bags_path)));
  }
  if (!existing_bag_paths.empty()) {
    ABSL_ASSIGN_OR_RETURN(existing,
                          MatchExistingBags(existing.inputs, sampling.existing_bags_path,
                                            existing_bag_paths, extraction.slide.coords_path));
  }
  if (extraction.encoder.name.empty() && !existing.encoder_name.empty())
    extraction.encoder.name = InferEncoderName(existing.encoder_name, existing.width);
  if (extraction.encoder.name.empty()) {
    return MakeInvalidArgumentError(
        "--encoder is required to encode the tiles of '", extraction.input_path.string(), "'",
        existing_bag_paths.empty() ? "" : ", because the bags do not record their encoder");
  }
  if (sampling.tiles_per_slide == 0)
    sampling.tiles_per_slide = DivideRoundingUp(kDefaultSampledTileCount, existing.inputs.size());
  sampling.max_feature_error = sampling.max_feature_error.value_or(kDefaultMaxFeatureError);
  return sampler;
}

absl::StatusOr<std::string> SlideSampler::ComputeSourceDigest() const {
  const ExtractArgs& extraction = args_.extraction;
  DigestBuilder builder;
  // Reading all of a cohort would take longer than encoding the sample. DeriveFileKey reads a
  // bounded part of each file, and most tile files contribute only their names and sizes.
  const auto add_files = [&](std::span<const Path> files) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const std::string key, DeriveFileKey(files));
    builder.AddFields(key);
    return absl::OkStatus();
  };
  builder.AddFields(extraction.encoder.name, *extraction.style.options.randomness.seed);
  for (const auto& [name, value] : args_.flag_values) builder.AddFields(name, value);
  for (const std::string& name : extraction.view_names) builder.AddFields(name);
  ABSL_ASSIGN_OR_RETURN(const ParsedEncoderName encoder, ParseEncoderName(extraction.encoder.name));
  ABSL_RETURN_IF_ERROR(add_files(ListExistingFiles(encoder.path)));
  ABSL_RETURN_IF_ERROR(add_files(existing_.bag_paths));
  for (const TileInput& input : existing_.inputs) {
    builder.AddFields(input.relative_name.string());
    std::error_code ignored_error;
    for (const Path& path : input.image_paths)
      builder.AddFields(path.filename().string(), fs::file_size(path, ignored_error));
    std::vector<Path> files = SelectKeyImages(input);
    if (input.is_slide()) {
      ABSL_ASSIGN_OR_RETURN(files, ListSlideDataFiles(input.path));
    }
    if (const Path path = ResolveCoordsFile(input, extraction.slide.coords_path); fs::exists(path))
      files.push_back(path);
    ABSL_RETURN_IF_ERROR(add_files(files));
  }
  return builder.GetDigest();
}

absl::StatusOr<std::vector<Path>> SlideSampler::ExtractTiles(std::span<const TileInput> inputs,
                                                             int64_t tiles_per_slide,
                                                             std::vector<std::string> view_names,
                                                             const Path& directory,
                                                             std::ostream& log) const {
  ExtractArgs extraction = args_.extraction;
  extraction.output_directory = directory;
  extraction.remote.sample_count = tiles_per_slide;
  extraction.view_names = std::move(view_names);
  ABSL_RETURN_IF_ERROR(ExtractBags(extraction, inputs, log));
  std::vector<Path> bag_paths;
  for (const TileInput& input : inputs) bag_paths.push_back(GetBagPath(extraction, input));
  return bag_paths;
}

absl::StatusOr<double> SlideSampler::CheckFeatures() const {
  const std::vector<int64_t> input_indices =
      SampleRandomIndices(/*key=*/0, kMaxCheckedSlideCount, std::ssize(existing_.inputs));
  std::vector<TileInput> inputs;
  inputs.reserve(input_indices.size());
  for (const int64_t index : input_indices) inputs.push_back(existing_.inputs[index]);
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<StagingDirectory> directory,
                        AnnotateStatus("the temporary directory",
                                       StagingDirectory::Create(fs::temp_directory_path())));
  fs::permissions(directory->path(), fs::perms::owner_all);  // Slide names are patient data.
  std::ostream discarded_log(nullptr);
  ABSL_ASSIGN_OR_RETURN(
      const std::vector<Path> sample_paths,
      ExtractTiles(inputs, DivideRoundingUp(kCheckedTileCount, inputs.size()),
                   {std::string(kControlView)}, directory->path() / "bags", discarded_log));
  std::vector<TileMatch> matches;
  std::vector<double> control_distances;
  for (const auto& [index, sample_path] : std::views::zip(input_indices, sample_paths)) {
    ABSL_ASSIGN_OR_RETURN(const Bag sample, ReadBag(sample_path));
    ABSL_ASSIGN_OR_RETURN(const Bag existing_bag, ReadBag(existing_.bag_paths[index]));
    ABSL_ASSIGN_OR_RETURN(const std::vector<TileMatch> bag_matches,
                          MatchTiles(sample, existing_bag));
    ABSL_ASSIGN_OR_RETURN(const std::vector<double> distances, ComputeControlDistances(sample));
    matches.append_range(bag_matches);
    control_distances.append_range(distances);
  }
  if (matches.empty())
    return MakeInvalidArgumentError("--coords has no tile for any of the checked slides");
  const double control_distance = ComputeMedian(control_distances);
  const auto comparison = FeatureComparison::FromMatches(matches, control_distance);
  const std::string summary = absl::StrFormat(
      "%s (medians of %d tiles from %d slides; a wrong crop has an error of 1, and "
      "--max-feature-error is %g)",
      comparison.ToString(), matches.size(), inputs.size(), *args_.max_feature_error);
  const std::string& encoder_name = args_.extraction.encoder.name;
  if (comparison.relative_error > *args_.max_feature_error) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the encoder '", encoder_name, "' does not reproduce the existing bags: ", summary, ". ",
        comparison.DescribeLikelyCauses()));
  }
  std::cout << "the encoder '" << encoder_name << "' reproduces the existing bags: " << summary
            << '\n'
            << std::flush;
  return control_distance;
}

absl::Status SlideSampler::CompareWithExistingBags(std::span<SlideSample> samples,
                                                   double control_distance) const {
  std::vector<FeatureComparison> comparisons(samples.size());
  const auto compare_sample = [&](int64_t index) -> absl::Status {
    SlideSample& sample = samples[index];
    ABSL_ASSIGN_OR_RETURN(const Bag sample_bag, ReadBag(sample.path));
    ABSL_ASSIGN_OR_RETURN(const Bag existing_bag, ReadBag(sample.existing_bag_path));
    ABSL_ASSIGN_OR_RETURN(const BagIdentity identity, ComputeBagIdentity(existing_bag));
    sample.fingerprints.push_back(identity.fingerprint);
    ABSL_ASSIGN_OR_RETURN(const std::vector<TileMatch> matches,
                          MatchTiles(sample_bag, existing_bag));
    if (!matches.empty())
      comparisons[index] = FeatureComparison::FromMatches(matches, control_distance);
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(ParallelFor(std::ssize(samples),
                                   ResolveThreadCount(args_.extraction.backend.engine.thread_count),
                                   compare_sample));
  const double max_error = kSlideErrorFactor * *args_.max_feature_error;
  std::set<std::string> descriptions;
  for (const auto& [sample, comparison] : std::views::zip(samples, comparisons)) {
    if (comparison.relative_error <= max_error) continue;
    descriptions.insert(
        absl::StrCat(sample.existing_bag_path.string(), " (", comparison.ToString(), ")"));
  }
  if (descriptions.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "%d bags are not reproduced from their slides, with a relative error above %.2f: %s. They "
      "may be from other slides or have another magnification; remove those slides, or raise "
      "--max-feature-error",
      descriptions.size(), max_error, FormatNameList(descriptions)));
}

absl::StatusOr<std::vector<SlideSample>> SlideSampler::ExtractSamples(const Path& directory) const {
  const bool has_existing_bags = !existing_.bag_paths.empty();
  ABSL_ASSIGN_OR_RETURN(const double control_distance, has_existing_bags ? CheckFeatures() : 0.0);
  const std::vector<TileInput>& inputs = existing_.inputs;
  std::cout << "encoding at most " << args_.tiles_per_slide << " tiles of each of " << inputs.size()
            << " slides; an interrupted run resumes from " << directory.string() << '\n'
            << std::flush;
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> sample_paths,
                        ExtractTiles(inputs, args_.tiles_per_slide, args_.extraction.view_names,
                                     directory, std::cerr));
  std::vector<SlideSample> samples;
  for (const auto& [index, input] : std::views::enumerate(inputs)) {
    SlideSample& sample = samples.emplace_back(sample_paths[index]);
    if (std::string patient = GetPatientFingerprint(input.relative_name.string()); !patient.empty())
      sample.fingerprints.push_back(std::move(patient));
    if (has_existing_bags) {
      sample.existing_bag_path = existing_.bag_paths[index];
    } else {
      sample.fingerprints.push_back(GetSlideNameFingerprint(input.relative_name));
    }
  }
  if (has_existing_bags) {
    ABSL_RETURN_IF_ERROR(CompareWithExistingBags(samples, control_distance));
  }
  return samples;
}

absl::Status RunCheckBagsCommand(CheckBagsArgs args) {
  args.sampling.extraction.given_flags = args.given_flags;
  ABSL_ASSIGN_OR_RETURN(const SlideSampler sampler, SlideSampler::Create(std::move(args.sampling)));
  return sampler.CheckFeatures().status();
}

}  // namespace slideaug
