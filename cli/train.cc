// The commands train-denoiser, distill-style and train-style.

#include "cli/train.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <set>

#include "absl/base/no_destructor.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "cli/input_listing.h"
#include "cli/model_path.h"
#include "cli/train_on_slides.h"
#include "client/command_line/error_collector.h"
#include "client/command_line/progress_reporter.h"
#include "core/io/bags/bag.h"
#include "core/io/weights/model_file.h"
#include "core/models/diffusion/paired.h"
#include "core/models/diffusion/paired_v1.h"
#include "core/models/site/site_shift.h"
#include "core/training/diffusion/train_paired.h"

namespace slideaug {
namespace {

// A study trains a model for each fold, and each reads the same reference.
void PrintNewNotes(std::string_view lines) {
  static absl::NoDestructor<std::set<std::string>> printed_lines;
  for (const std::string_view line : absl::StrSplit(lines, '\n', absl::SkipEmpty())) {
    if (printed_lines->emplace(line).second) std::cerr << line << '\n';
  }
}

// Locks the model unless `options` has a writer, installs the callbacks in `options`, calls
// `train_model`, which must train with those options, and prints its report.
absl::StatusOr<TrainingProgress> TrainWithProgress(
    const Path& model_path, const OutputOptions& output_options, TrainingOptions& options,
    absl::FunctionRef<absl::StatusOr<TrainingReport>()> train_model) {
  if (!options.writer) {
    ABSL_ASSIGN_OR_RETURN(options.writer, LockModel(model_path, output_options));
  }
  options.on_note = PrintNewNotes;
  std::optional<ProgressReporter> reporter(std::in_place, "steps", options.max_step_count);
  options.on_progress = [&](const TrainingProgress& progress) {
    reporter->ReportProgress(progress.step,
                             absl::StrFormat(", best validation error %.4g", progress.best_error));
  };
  ABSL_ASSIGN_OR_RETURN(const TrainingReport report, train_model());
  reporter.reset();
  if (report.resumed_step > 0) std::cout << "resumed from step " << report.resumed_step << '\n';
  PrintModelSummary(model_path, report.was_up_to_date, report.provenance);
  if (report.stop_reason == StopReason::kTimeLimit) {
    std::cout << "reached the time limit at step " << report.progress.step
              << "; run the same command again to resume from "
              << GetCheckpointPath(model_path).string() << '\n';
  }
  return report.progress;
}

// Returns an empty list if `labels_path` is empty.
absl::StatusOr<std::vector<BagSite>> ReadSites(const Path& bags_path, const Path& labels_path) {
  if (labels_path.empty()) return std::vector<BagSite>();
  ABSL_ASSIGN_OR_RETURN(BagSites sites, ReadBagSites(bags_path, std::span(&labels_path, 1)));
  if (!sites.has_site_column) {
    return MakeInvalidArgumentError(labels_path.string(),
                                    ": the table has no site column; add a column named site");
  }
  PrintNewNotes(sites.notes);
  return std::move(sites.bags);
}

}  // namespace

absl::StatusOr<OutputWriter> LockModel(const Path& model_path, const OutputOptions& options) {
  ABSL_RETURN_IF_ERROR(ValidateModelExtension(model_path));
  return OutputWriter::LockFile(model_path, options);
}

void PrintModelSummary(const Path& model_path, bool was_up_to_date, std::string_view provenance) {
  std::cout << (was_up_to_date ? "already up to date: " : "wrote ") << model_path.string() << ": "
            << provenance << '\n';
}

absl::Status TrainOnBagFiles(TrainDenoiserArgs args, std::span<const Path> bag_paths) {
  const auto train_model = [&] {
    return TrainDenoiser(bag_paths, args.model_path, args.options, args.config);
  };
  ABSL_ASSIGN_OR_RETURN(
      const TrainingProgress progress,
      TrainWithProgress(args.model_path, {.overwrite = args.overwrite}, args.options, train_model));
  ABSL_ASSIGN_OR_RETURN(const ModelFile model, ReadModelFile(args.model_path, DigestMode::kSkip));
  if (model.GetMetadata("architecture") == kSiteArchitecture) return absl::OkStatus();
  if (model.GetMetadata("architecture") == PairedNetwork::kArchitecture) {
    std::cout << absl::StrFormat(
        "validation: the model predicts %.1f%% of the squared change that the views make to the "
        "features, and samples the rest\n",
        100 * std::max(0.0, std::stod(model.GetMetadata(kPredictedFractionKey))));
  } else if (model.GetMetadata("architecture") == PairedV1Network::kArchitecture) {
    std::cout << absl::StrFormat(
        "validation: the predicted views have %.1f%% less squared error than unaugmented "
        "features\n",
        100 * (1 - progress.best_error));
  } else if (args.config.architecture == DenoiserConfig::Architecture::kUNet) {
    std::cout << absl::StrFormat("validation: the predicted noise has an MSE of %.4f\n",
                                 progress.best_error);
  } else {
    std::cout << absl::StrFormat(
        "validation: the predicted noise has an MSE of %.4f on the leading principal axes, %.1f%% "
        "below the linear denoiser's\n",
        progress.best_error, 100 * (1 - progress.best_error / progress.initial_error));
  }
  return absl::OkStatus();
}

absl::Status RunTrainDenoiserCommand(TrainDenoiserArgs args) {
  if (HasTileInput(args)) return TrainOnSlides(std::move(args));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> bag_paths,
                        ReportSkippedFiles(ListBags(args.input_path)));
  ABSL_RETURN_IF_ERROR(RejectSamplingFlags(
      args.sampling, args.given_flags,
      absl::StrCat("to slides or tiles; got '", args.input_path.string(), "', which has bags")));
  ABSL_ASSIGN_OR_RETURN(args.config.views, FindViews(args.view_names));
  ABSL_ASSIGN_OR_RETURN(args.config.bag_sites, ReadSites(args.input_path, args.labels_path));
  ABSL_ASSIGN_OR_RETURN(args.config.reference_sites,
                        ReadSites(args.reference_bags_path, args.reference_labels_path));
  return TrainOnBagFiles(std::move(args), bag_paths);
}

absl::Status RunDistillStyleCommand(DistillStyleArgs args) {
  ErrorCollector errors;
  StyleTrainingConfig& config = args.config;
  config.on_image_skipped = [&](const absl::Status& status) { errors.AddStatus(status); };
  const auto train_model = [&] {
    return DistillStyleModel(args.teacher_path, args.initial_student_path, config,
                             args.distillation);
  };
  ABSL_ASSIGN_OR_RETURN(
      const TrainingProgress progress,
      TrainWithProgress(config.model_path,
                        {.overwrite = args.overwrite,
                         .input_paths = {args.teacher_path, args.initial_student_path}},
                        config.options, train_model));
  std::cout << absl::StrFormat(
      "validation: the student's output has a PSNR of %.1f dB against its target\n"
      "sample images: %s\n",
      -10 * std::log10(progress.best_error), GetContactSheetPath(config.model_path).string());
  return errors.GetCombinedStatus();
}

absl::Status RunTrainStyleCommand(TrainStyleArgs args) {
  ErrorCollector errors;
  StyleTrainingConfig& config = args.config;
  config.on_image_skipped = [&](const absl::Status& status) { errors.AddStatus(status); };
  const auto train_model = [&] {
    return TrainStyleDecoder(args.encoder_path, args.initial_decoder_path, args.encoder_depth,
                             config);
  };
  ABSL_RETURN_IF_ERROR(
      TrainWithProgress(config.model_path,
                        {.overwrite = args.overwrite,
                         .input_paths = {args.encoder_path, args.initial_decoder_path}},
                        config.options, train_model)
          .status());
  ABSL_ASSIGN_OR_RETURN(const ModelFile model, ReadModelFile(config.model_path));
  for (const std::string_view loss_name : {"content", "style"}) {
    const std::string metadata_key = absl::StrCat("held_out_", loss_name, "_loss");
    std::cout << "validation " << loss_name << " loss: " << model.GetMetadata(metadata_key) << " ("
              << model.GetMetadata(metadata_key + "_untrained") << " before training)\n";
  }
  std::cout << "sample images: " << GetContactSheetPath(config.model_path).string() << '\n';
  return errors.GetCombinedStatus();
}

}  // namespace slideaug
