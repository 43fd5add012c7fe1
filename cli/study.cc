#include "cli/study.h"

#include <malloc.h>

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <map>
#include <numeric>
#include <optional>
#include <ranges>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "cli/model_path.h"
#include "cli/train_on_slides.h"
#include "cli/trainer_process.h"
#include "core/base/random.h"
#include "core/base/staging_directory.h"
#include "core/io/bags/bag.h"
#include "core/io/tables/bag_sites.h"
#include "core/io/tables/cell_text.h"
#include "core/io/tables/name_list.h"
#include "server/server.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

// The trainer's methods that send bags to a denoiser.
constexpr std::string_view kDefaultMethod = "default";
constexpr std::string_view kAugDiffMethod = "augdiff";
// The trainer replaces the placeholders in the same way.
constexpr std::string_view kModelNameFormat = "{method}-fold-{fold}";

bool HasMethod(const StudyArgs& args, std::string_view name) {
  return std::ranges::any_of(args.methods, [&](std::string_view method) {
    return method.substr(0, method.find(':')) == name;
  });
}

// Without settings, the method `default` trains on stored views and takes only the whitening from a
// paired model.
bool MayGenerateViews(const StudyArgs& args) {
  return std::ranges::any_of(args.methods, [](std::string_view method) {
    return method.starts_with(absl::StrCat(kDefaultMethod, ":"));
  });
}

// Returns the methods for which the study trains a denoiser in each fold.
std::vector<std::string_view> ListTrainedMethods(const StudyArgs& args) {
  if (!args.server_address.empty() || !args.model.empty()) return {};
  std::vector<std::string_view> names = {kDefaultMethod, kAugDiffMethod};
  std::erase_if(names, [&](std::string_view name) { return !HasMethod(args, name); });
  return names;
}

absl::Status ValidateFlags(const StudyArgs& args) {
  const std::vector<std::string_view> trained_methods = ListTrainedMethods(args);
  const auto reject_flags = [&](absl::Span<const std::string_view> flag_names,
                                std::string_view method) {
    return args.given_flags.RejectFlags(
        flag_names,
        absl::StrCat("to the method ", method, ", without --server and --model; got --augment ",
                     absl::StrJoin(args.methods, ",")));
  };
  if (!std::ranges::contains(trained_methods, kDefaultMethod)) {
    ABSL_RETURN_IF_ERROR(reject_flags({"--reference-bags", "--reference-labels"}, kDefaultMethod));
  }
  if (!std::ranges::contains(trained_methods, kAugDiffMethod)) {
    ABSL_RETURN_IF_ERROR(reject_flags({"--augdiff-arch"}, kAugDiffMethod));
  }
  if (trained_methods.empty()) {
    ABSL_RETURN_IF_ERROR(reject_flags({"--denoiser-steps", "--slides"}, "default or augdiff"));
  }
  const SamplingArgs& sampling = args.denoiser.sampling;
  if (sampling.extraction.input_path.empty()) {
    ABSL_RETURN_IF_ERROR(args.given_flags.RejectFlags({"--encoder", "--views"}, "with --slides"));
    ABSL_RETURN_IF_ERROR(RejectSamplingFlags(sampling, args.given_flags, "with --slides"));
  }
  if (!args.server_address.empty()) return absl::OkStatus();
  for (const std::string& method : args.methods) {
    if (method.contains(":model="))
      return MakeInvalidArgumentError("'", method, "': the setting model=NAME requires --server");
  }
  if (!HasMethod(args, kDefaultMethod) && !HasMethod(args, kAugDiffMethod)) {
    return args.given_flags.RejectFlags(
        {"--model"},
        "to the methods default and augdiff; got --augment " + absl::StrJoin(args.methods, ","));
  }
  return args.model.empty() ? absl::OkStatus() : ValidateModelExtension(args.model);
}

// Runs `slideaug-trainer study` with the user's arguments and `extra_arguments`.
absl::Status RunTrainerStudy(const StudyArgs& args, const std::vector<std::string>& extra_arguments,
                             const std::string& token = "") {
  const TrainingOptions& options = args.denoiser.options;
  std::vector<std::string> arguments = {"study",
                                        "--out=" + args.output_directory.string(),
                                        "--augment=" + absl::StrJoin(args.methods, ","),
                                        absl::StrCat("--seed=", options.seed),
                                        "--device=" + options.device,
                                        "--report-command=" + args.command_line};
  if (options.thread_count > 0)
    arguments.push_back(absl::StrCat("--threads=", options.thread_count));
  if (args.denoiser.overwrite) arguments.emplace_back("--overwrite");
  if (args.denoiser.config.skip_distribution_check)
    arguments.emplace_back("--skip-distribution-check");
  arguments.append_range(extra_arguments);
  arguments.append_range(args.trainer_arguments);
  // Last, because the trainer then takes the last value as the bags if they are missing so far.
  if (!args.label_paths.empty()) arguments.emplace_back("--labels");
  arguments.append_range(args.label_paths);
  return RunTrainerProcess(arguments, token);
}

// Maps each link under `directory` to the bag that it points to.
std::map<std::string, std::string> ReadLinkTargets(const Path& directory) {
  std::map<std::string, std::string> targets;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(directory)) {
    if (entry.is_symlink()) targets[entry.path()] = fs::read_symlink(entry.path());
  }
  return targets;
}

std::set<Path> ListLinkedBags(const Path& directory) {
  return {std::from_range, ReadLinkTargets(directory) | std::views::values};
}

// The links of a fold are temporary, so an error must name the bags that they point to.
absl::Status ReplaceLinksInMessage(const absl::Status& status, const Path& fold_directory) {
  if (status.ok()) return status;
  return {status.code(), absl::StrReplaceAll(status.message(), ReadLinkTargets(fold_directory))};
}

enum class ViewCoverage : uint8_t { kNoBag, kSomeBags, kAllBags };

absl::StatusOr<ViewCoverage> FindViewCoverage(const Path& bags_directory) {
  ABSL_ASSIGN_OR_RETURN(const FileListing listing, ListBags(bags_directory));
  size_t count = 0;
  for (const Path& path : listing.paths) {
    ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(path));
    count += !bag.views.empty();
  }
  if (count == 0) return ViewCoverage::kNoBag;
  return count < listing.paths.size() ? ViewCoverage::kSomeBags : ViewCoverage::kAllBags;
}

// The trainer recognises copies of bags, but not a patient's other slides in the reference.
absl::Status ValidateReferencePatients(const TrainDenoiserArgs& args, const Path& patients_path) {
  if (args.reference_bags_path.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const std::string patient_lines,
                        AnnotateStatus(patients_path.string(), ReadFile(patients_path)));
  std::set<std::string> cohort_patients;
  for (const std::string_view patient : absl::StrSplit(patient_lines, '\n'))
    cohort_patients.insert(CanonicalizeValue(patient));
  ABSL_ASSIGN_OR_RETURN(const BagSites reference,
                        ReadBagSites(args.reference_bags_path, {&args.reference_labels_path, 1}));
  std::set<std::string> shared_patients;
  for (const BagSite& bag : reference.bags) {
    // Without a patient ID, `patient` is the file's name, which unrelated cohorts may share.
    if (cohort_patients.contains(bag.patient) &&
        bag.patient != CanonicalizeValue(bag.path.stem().string()))
      shared_patients.insert(bag.patient);
  }
  if (shared_patients.empty()) return absl::OkStatus();
  return MakeInvalidArgumentError(
      args.reference_labels_path.string(), ": the reference has ", shared_patients.size(),
      " patients of the study (", FormatNameList(shared_patients),
      "), which would leak test data into training; remove their rows, or give different patients "
      "different IDs");
}

// `paths` are absolute, sorted and not empty.
Path FindCommonDirectory(std::span<const Path> paths) {
  const Path first_directory = paths.front().parent_path();
  const auto end = std::ranges::mismatch(first_directory, paths.back()).in1;
  return std::accumulate(first_directory.begin(), end, Path(), std::divides());
}

// The result of --slides: a sample of each slide that trains a denoiser in any fold.
struct CohortSamples {
  SlideSampler sampler;
  std::vector<SlideSample> samples;
};

absl::StatusOr<std::optional<CohortSamples>> ExtractCohortSamples(const StudyArgs& args,
                                                                  const Path& folds_directory) {
  if (args.denoiser.sampling.extraction.input_path.empty()) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(const ViewCoverage coverage, FindViewCoverage(folds_directory / "fold-0"));
  if (coverage == ViewCoverage::kAllBags) {
    ABSL_RETURN_IF_ERROR(args.given_flags.RejectFlags({"--slides"}, "to bags without views"));
  }
  SamplingArgs sampling = GetSamplingArgs(args.denoiser);
  sampling.extraction.given_flags = args.given_flags;
  const std::vector<Path> bag_paths(std::from_range, ListLinkedBags(folds_directory));
  sampling.existing_bags_path = FindCommonDirectory(bag_paths);
  ABSL_ASSIGN_OR_RETURN(SlideSampler sampler, SlideSampler::Create(std::move(sampling), bag_paths));
  // Hidden, because the output directory may be among the bags.
  ABSL_ASSIGN_OR_RETURN(std::vector<SlideSample> samples,
                        sampler.ExtractSamples(args.output_directory / ".samples"));
  return CohortSamples{std::move(sampler), std::move(samples)};
}

// Uses only the samples of the bags in `denoiser.input_path`, the fold's training patients.
absl::Status TrainOnFoldSamples(const TrainDenoiserArgs& denoiser, const CohortSamples& cohort) {
  const std::set<Path> training_bags = ListLinkedBags(denoiser.input_path);
  std::vector<SlideSample> samples = cohort.samples;
  std::erase_if(samples, [&](const SlideSample& sample) {
    return !training_bags.contains(sample.existing_bag_path);
  });
  if (samples.empty()) {
    return MakeInvalidArgumentError("--slides has no slide of a training patient of ",
                                    denoiser.input_path.filename().string());
  }
  return TrainDenoiserOnSamples(denoiser, cohort.sampler, samples);
}

// `folds_directory` is the output of the trainer's --write-folds. Returns the path of the model.
absl::StatusOr<Path> TrainFoldDenoiser(const StudyArgs& args, std::string_view method,
                                       const Path& folds_directory, int fold_index,
                                       const std::optional<CohortSamples>& cohort_samples) {
  const std::string fold_name = absl::StrCat("fold-", fold_index);
  const std::string model_name = absl::StrReplaceAll(
      kModelNameFormat, {{"{method}", method}, {"{fold}", absl::StrCat(fold_index)}});
  TrainDenoiserArgs denoiser = args.denoiser;
  denoiser.input_path = folds_directory / fold_name;
  ABSL_ASSIGN_OR_RETURN(const ViewCoverage coverage, FindViewCoverage(denoiser.input_path));
  const bool has_views = cohort_samples || coverage != ViewCoverage::kNoBag;
  const Path sites_path = folds_directory / "labels" / (fold_name + ".csv");
  denoiser.model_path =
      args.output_directory / "models" / absl::StrCat(model_name, kModelExtensions[0]);
  if (method == kAugDiffMethod) {
    denoiser.reference_bags_path.clear();
    denoiser.reference_labels_path.clear();
    denoiser.config.architecture = args.augdiff_architecture;
    denoiser.config.conditional =
        has_views && args.augdiff_architecture != DenoiserConfig::Architecture::kPaired;
  } else if (!has_views || !denoiser.reference_bags_path.empty()) {  // A site model.
    if (denoiser.reference_bags_path.empty() && fs::exists(sites_path))
      denoiser.labels_path = sites_path;
    if (!HasMethod(args, kAugDiffMethod)) {
      ABSL_RETURN_IF_ERROR(args.given_flags.RejectFlags(
          {"--denoiser-steps"}, "to the method augdiff, or to bags with views and no reference"));
    }
  } else if (coverage == ViewCoverage::kAllBags && !MayGenerateViews(args) &&
             !args.given_flags.ContainsAny({"--denoiser-steps"})) {
    denoiser.options.max_step_count = 1;  // The whitening is fitted before the first step.
  }
  std::cout << "fold " << fold_index << ": training the denoiser of the method " << method << '\n'
            << std::flush;
  ABSL_RETURN_IF_ERROR(cohort_samples ? TrainOnFoldSamples(denoiser, *cohort_samples)
                                      : ReplaceLinksInMessage(RunTrainDenoiserCommand(denoiser),
                                                              denoiser.input_path));
  return denoiser.model_path;
}

// Returns the paths of the models.
absl::StatusOr<std::vector<Path>> TrainFoldDenoisers(const StudyArgs& args,
                                                     std::span<const std::string_view> methods,
                                                     const Path& folds_directory) {
  ABSL_RETURN_IF_ERROR(RunTrainerStudy(args, {"--write-folds=" + folds_directory.string()}));
  ABSL_RETURN_IF_ERROR(ValidateReferencePatients(args.denoiser, folds_directory / "patients.txt"));
  ABSL_ASSIGN_OR_RETURN(const std::optional<CohortSamples> cohort_samples,
                        ExtractCohortSamples(args, folds_directory));
  std::vector<Path> model_paths;
  for (int fold_index = 0; fs::exists(folds_directory / absl::StrCat("fold-", fold_index));
       ++fold_index) {
    for (const std::string_view method : methods) {
      ABSL_ASSIGN_OR_RETURN(
          model_paths.emplace_back(),
          TrainFoldDenoiser(args, method, folds_directory, fold_index, cohort_samples));
    }
  }
  malloc_trim(0);  // The trainer needs the memory of the training sets.
  return model_paths;
}

// `model_name` is the value of the trainer's --model.
absl::Status ServeModelsToTrainer(const StudyArgs& args, std::vector<Path> model_paths,
                                  std::string_view model_name) {
  ServerOptions options{.engine = {.model_paths = std::move(model_paths),
                                   .device = args.denoiser.options.device,
                                   .thread_count = args.denoiser.options.thread_count},
                        .listen_address = "127.0.0.1:0"};
  // Other users of this machine can connect to a loopback address.
  options.calls.security.token = absl::StrCat(absl::Hex(GenerateSeed(), absl::kZeroPad16),
                                              absl::Hex(GenerateSeed(), absl::kZeroPad16));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(options));
  const absl::Status status =
      RunTrainerStudy(args, {"--server=" + server->address(), absl::StrCat("--model=", model_name)},
                      options.calls.security.token);
  return status.ok() || server->GetFailureStatus().ok() ? status : server->GetFailureStatus();
}

}  // namespace

absl::Status RunStudyCommand(const StudyArgs& args) {
  ABSL_RETURN_IF_ERROR(ValidateFlags(args));
  if (!args.server_address.empty()) {
    std::vector<std::string> server_arguments = {"--server=" + args.server_address};
    if (!args.model.empty()) server_arguments.push_back("--model=" + args.model);
    return RunTrainerStudy(args, server_arguments);
  }
  if (!args.model.empty())
    return ServeModelsToTrainer(args, {args.model}, Path(args.model).stem().string());
  const std::vector<std::string_view> methods = ListTrainedMethods(args);
  if (methods.empty()) return RunTrainerStudy(args, {});

  // The lock spans all stages. The folds are not kept: every run derives them from its arguments,
  // and the digests of the stored models detect a change.
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<StagingDirectory> staging_directory,
                        AnnotateStatus(args.output_directory.string(),
                                       StagingDirectory::Lock(args.output_directory, "study")));
  ABSL_ASSIGN_OR_RETURN(std::vector<Path> model_paths,
                        TrainFoldDenoisers(args, methods, staging_directory->path() / "folds"));
  return ServeModelsToTrainer(args, std::move(model_paths), kModelNameFormat);
}

}  // namespace slideaug
