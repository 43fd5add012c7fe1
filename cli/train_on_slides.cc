#include "cli/train_on_slides.h"

#include <set>
#include <utility>

#include "cli/train.h"
#include "core/base/digest.h"
#include "core/io/bags/bag.h"
#include "core/io/images/codec.h"
#include "core/io/slides/formats.h"
#include "core/io/weights/model_file.h"

namespace slideaug {

namespace fs = std::filesystem;

bool HasTileInput(const TrainDenoiserArgs& args) {
  const Path& path = args.input_path;
  if (!fs::is_directory(path)) {
    return !ValidateBagExtension(path).ok() &&
           (IsSlide(path, /*max_tile_pixels=*/0) || !args.sampling.flag_values.empty());
  }
  const auto has_slides = [&] { return ListDirectory(path, kSlideExtensions).ok(); };
  if (!ListBags(path).ok()) return has_slides() || ListDirectory(path, kImageExtensions).ok();
  return !args.sampling.existing_bags_path.empty() ||
         (!args.sampling.flag_values.empty() && has_slides());
}

SamplingArgs GetSamplingArgs(const TrainDenoiserArgs& args) {
  SamplingArgs sampling = args.sampling;
  ExtractArgs& extraction = sampling.extraction;
  extraction.view_names = args.view_names;
  extraction.style.options.randomness.seed = args.options.seed;
  extraction.backend.engine.device = args.options.device;
  extraction.backend.engine.thread_count = args.options.thread_count;
  extraction.given_flags = args.given_flags;
  return sampling;
}

absl::Status TrainDenoiserOnSamples(TrainDenoiserArgs args, const SlideSampler& sampler,
                                    std::span<const SlideSample> samples) {
  std::vector<Path> bag_paths;
  std::set<std::string> fingerprints;
  for (const SlideSample& sample : samples) {
    bag_paths.push_back(sample.path);
    fingerprints.insert_range(sample.fingerprints);
  }
  args.config.source_fingerprints.assign_range(fingerprints);
  // The feature check has shown that this name and --encoder denote the same encoder.
  args.config.encoder_name = sampler.recorded_encoder_name();
  return TrainOnBagFiles(std::move(args), bag_paths);
}

absl::Status TrainOnSlides(TrainDenoiserArgs args) {
  const std::string condition =
      absl::StrCat("to bags; got '", args.input_path.string(), "', which has slides or tiles");
  ABSL_RETURN_IF_ERROR(args.given_flags.RejectFlags(
      {"--labels", "--reference-bags", "--reference-labels"}, condition));
  if (args.config.architecture == DenoiserConfig::Architecture::kSite)
    return MakeInvalidArgumentError("--arch site applies only ", condition, "; remove the flag");
  args.sampling.extraction.input_path = args.input_path;
  args.sampling.extraction.encoder.name = std::exchange(args.config.encoder_name, "");
  ABSL_ASSIGN_OR_RETURN(const SlideSampler sampler, SlideSampler::Create(GetSamplingArgs(args)));
  const Path& model_path = args.model_path;
  ABSL_ASSIGN_OR_RETURN(args.options.writer, LockModel(model_path, {.overwrite = args.overwrite}));

  // Hidden, so that no listing of the model's directory takes the samples for the user's bags.
  const Path samples_directory =
      model_path.parent_path() / absl::StrCat(".", model_path.filename().string(), ".samples");
  const Path checkpoint_path = GetCheckpointPath(model_path);
  // The samples of a finished model are gone, so only this digest can identify it without encoding.
  ABSL_ASSIGN_OR_RETURN(const std::string sampler_digest, sampler.ComputeSourceDigest());
  args.config.source_digest =
      ComputeDigest(sampler_digest, int{std::to_underlying(args.config.architecture)},
                    args.config.conditional, args.options.max_step_count);
  if (!fs::exists(checkpoint_path)) {
    const ModelFile model = ReadModelFile(model_path, DigestMode::kSkip).value_or(ModelFile());
    if (model.GetMetadata(kSourceDigestKey) != args.config.source_digest) {
      ABSL_RETURN_IF_ERROR(args.options.writer->ValidateReplaceable(model_path, /*origin=*/{}));
    } else if (!fs::exists(samples_directory)) {
      PrintModelSummary(model_path, /*was_up_to_date=*/true, model.GetMetadata("provenance"));
      return absl::OkStatus();
    }
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<SlideSample> samples,
                        sampler.ExtractSamples(samples_directory));
  ABSL_RETURN_IF_ERROR(TrainDenoiserOnSamples(args, sampler, samples));
  if (!fs::exists(checkpoint_path)) fs::remove_all(samples_directory);
  return absl::OkStatus();
}

}  // namespace slideaug
