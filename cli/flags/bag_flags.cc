// The flags of the commands that augment bags and train denoisers.

#include <ranges>

#include "absl/functional/function_ref.h"
#include "cli/flags/command_flags.h"
#include "cli/flags/shared_flags.h"
#include "cli/sampling_defaults.h"
#include "client/command_line/common_flags.h"

namespace slideaug {
namespace {

void AddReferenceFlags(CLI::App& app, TrainDenoiserArgs& args) {
  CLI::Option* bags_flag =
      app.add_option("--reference-bags", args.reference_bags_path,
                     "Directory of other cohorts' bags, from the same encoder, on which the "
                     "differences between sites are measured")
          ->check(CLI::ExistingDirectory);
  CLI::Option* labels_flag =
      app.add_option("--reference-labels", args.reference_labels_path,
                     "Table of the reference bags, with the columns slide_id, site and optionally "
                     "cohort")
          ->check(CLI::ExistingFile);
  bags_flag->needs(labels_flag);
  labels_flag->needs(bags_flag);
}

// Records in `args.flag_values` the values of the flags that `add_flags` adds.
void AddRecordedFlags(CLI::App& app, SamplingArgs& args, absl::FunctionRef<void()> add_flags) {
  const size_t previous_flag_count = app.get_options().size();
  add_flags();
  for (CLI::Option* flag : app.get_options() | std::views::drop(previous_flag_count)) {
    flag->each([&args, name = flag->get_name()](const std::string& value) {
      absl::StrAppend(&args.flag_values[name], value, ",");
    });
  }
}

CLI::Option* AddExistingBagsFlag(CLI::App& app, SamplingArgs& args) {
  return app
      .add_option("--bags", args.existing_bags_path,
                  "Existing bags of the slides, from Trident, CLAM, STAMP or `slideaug extract`: a "
                  "file or a directory. They provide the tile positions, and their features must "
                  "be reproduced. Slides without a bag are not used")
      ->check(CLI::ExistingPath);
}

// The flags with which existing bags are reproduced, except --encoder.
void AddReproductionFlags(CLI::App& app, SamplingArgs& args) {
  ExtractArgs& extraction = args.extraction;
  AddEncoderInputFlags(app, extraction.encoder);
  AddInferenceFlags(app, extraction.backend.engine, extraction.backend.gpu_memory_bytes);
  app.add_option("--max-feature-error", args.max_feature_error,
                 absl::StrCat("Largest accepted distance between a tile's features and its row in "
                              "an existing bag, relative to the change that a wrong crop causes; "
                              "default: ",
                              kDefaultMaxFeatureError))
      ->check(CLI::PositiveNumber);
}

void AddSampleFlag(CLI::App& app, SamplingArgs& args) {
  app.add_option("--sample", args.tiles_per_slide,
                 absl::StrCat("Encode at most this many random tiles of each slide; default: ",
                              kDefaultSampledTileCount, " divided by the number of slides"))
      ->check(CLI::PositiveNumber);
}

void AddBagEncoderFlag(CLI::App& app, SamplingArgs& args) {
  app.add_option("--encoder", args.extraction.encoder.name,
                 absl::StrCat("The encoder that produced the bags: ", kEncoderSourceHelp,
                              "; default: the name stored in the bags"));
}

}  // namespace

void AddCheckBagsFlags(CLI::App& app, CheckBagsArgs& args) {
  SamplingArgs& sampling = args.sampling;
  ExtractArgs& extraction = sampling.extraction;
  app.add_option("slides", extraction.input_path,
                 "A slide, a directory of slides, or a directory of tiles for each slide")
      ->required();
  AddExistingBagsFlag(app, sampling)->required();
  AddBagEncoderFlag(app, sampling);
  AddSavedGridFlags(app, extraction.slide);
  AddReproductionFlags(app, sampling);
  AddDeviceFlags(app, extraction.backend.engine.device, extraction.backend.engine.thread_count);
}

void AddAugmentFlags(CLI::App& app, AugmentArgs& args) {
  app.add_option(
         "in", args.input_path,
         "A bag (the tile features of one slide) as .h5, .pt, .npy or .csv, or a directory of bags")
      ->required();
  app.add_option("--out", args.output_path,
                 "Output file, whose extension selects the format, or output directory")
      ->required();
  AddDiffusionFlags(app, args.options);
  AddRandomnessFlags(app, args.options.randomness);
  app.add_option("--encoder", args.options.encoder,
                 "Name of the encoder that produced the features, which must match the model's; "
                 "default: the name stored in each bag");
  AddListFlag(
      app, "--view", args.view_names,
      "For a paired or conditional model: the views (image augmentations, such as hed,blur) from "
      "which one is selected at random; default: all that the model supports");
  app.add_flag("--view-per-row", args.options.view_per_row,
               "Select a random view for each row (tile) instead of one for the whole bag");
  app.add_flag(
      "--skip-distribution-check", args.options.skip_distribution_check,
      "Also augment bags whose features differ grossly from the model's training features");
  AddBackendFlags(
      app, args.backend,
      "Denoiser: a .safetensors file from train-denoiser or, with --server, the name of a model on "
      "the server, which may be omitted if the server has only one denoiser");
  AddRemoteInputFlags(app, args.remote);
  AddOverwriteFlag(app, args.overwrite);
}

void AddTrainDenoiserFlags(CLI::App& app, TrainDenoiserArgs& args) {
  app.add_option("input", args.input_path,
                 "Directory of bags; or a slide, a directory of slides or of tiles, of which a "
                 "sample is encoded with views. Include only training patients, to avoid test set "
                 "leakage")
      ->required();
  app.add_option("--encoder", args.config.encoder_name,
                 absl::StrCat("For bags, the name of their encoder, to record in the model. For "
                              "slides or tiles, the encoder to run: ",
                              kEncoderSourceHelp, "; default: the name stored in the bags"));
  using enum DenoiserConfig::Architecture;
  AddChoiceFlag(app, "--arch", args.config.architecture,
                {{"site", kSite}, {"paired", kPaired}, {"mlp", kMlp}, {"unet", kUNet}},
                "Architecture: site shifts a whole bag as another hospital would; paired predicts "
                "how a view (an image augmentation from `extract "
                "--views`) changes a tile's features; mlp is a small diffusion model; unet is the "
                "much slower diffusion model of the AugDiff paper. Default: mlp with "
                "--conditional, paired for bags with views and no sites, otherwise site");
  app.add_option("--labels", args.labels_path,
                 "Label table with a site column, from which a site model takes the differences "
                 "between sites")
      ->check(CLI::ExistingFile);
  AddReferenceFlags(app, args);
  app.add_flag("--conditional", args.config.conditional,
               "Condition the mlp or unet model on the view of each row, so that requests can "
               "select a view");
  AddListFlag(app, "--views", args.view_names,
              absl::StrCat("Views to train on in addition to the original features, separated by "
                           "commas; default: all views in the bags or, for slides or tiles, ",
                           kDefaultSampleViews));
  SamplingArgs& sampling = args.sampling;
  AddRecordedFlags(app, sampling, [&] {
    AddSampleFlag(app, sampling);
    CLI::Option* bags_flag = AddExistingBagsFlag(app, sampling);
    AddSlideFlags(app, sampling.extraction.slide);
    for (const char* name : {"--mpp", "--size", "--min-tissue", "--region"})
      bags_flag->excludes(name);
    AddReproductionFlags(app, sampling);
    app.get_option("--max-feature-error")->needs(bags_flag);
  });
  app.add_flag("--skip-distribution-check", args.config.skip_distribution_check,
               "Also train on rows and bags whose features differ grossly from the others");
  AddTrainingFlags(app, args.model_path, args.options);
  AddOverwriteFlag(app, args.overwrite);
}

void AddStudyFlags(CLI::App& app, StudyArgs& args) {
  app.usage(
      "slideaug study BAGS --labels TABLE --out DIRECTORY [OPTIONS]\n\n"
      "Every other flag of `slideaug-trainer study` is accepted too, such as --by-site,\n"
      "--folds, --fractions, --repeats and --arch. See `slideaug-trainer study --help`.");
  app.allow_extras();
  app.parse_complete_callback([&] { args.trainer_arguments = app.remaining(); });
  app.add_option("--labels", args.label_paths,
                 "Table of slide IDs, with a class label or a survival time and event, and "
                 "optionally a patient and a site");
  app.add_option("--out", args.output_directory,
                 "Output directory for the models and the report; rerun the same command to resume "
                 "after an interruption")
      ->required();
  AddReferenceFlags(app, args.denoiser);
  SamplingArgs& sampling = args.denoiser.sampling;
  app.add_option("--slides", sampling.extraction.input_path,
                 "Directory of the bags' slides or tiles. A sample of their tiles is encoded with "
                 "views, and trains a paired denoiser for each fold")
      ->check(CLI::ExistingDirectory)
      ->excludes("--reference-bags");
  AddBagEncoderFlag(app, sampling);
  AddListFlag(app, "--views", args.denoiser.view_names,
              absl::StrCat("Views of the sampled tiles, separated by commas; default: ",
                           kDefaultSampleViews));
  AddRecordedFlags(app, sampling, [&] {
    AddSampleFlag(app, sampling);
    AddSavedGridFlags(app, sampling.extraction.slide);
    AddReproductionFlags(app, sampling);
  });
  AddListFlag(app, "--augment", args.methods,
              "Comma-separated methods of slideaug-trainer; the first is the baseline for the "
              "others; default: none,default");
  using enum DenoiserConfig::Architecture;
  AddChoiceFlag(app, "--augdiff-arch", args.augdiff_architecture,
                {{"mlp", kMlp}, {"unet", kUNet}, {"paired", kPaired}},
                "Architecture of the denoisers of the method augdiff; default: mlp");
  TrainingOptions& options = args.denoiser.options;
  AddFlagWithDefault(app, "--denoiser-steps", options.max_step_count,
                     "Maximum number of optimiser steps for each denoiser")
      ->check(CLI::PositiveNumber);
  app.add_option("--model", args.model,
                 "Use this denoiser instead of training one for each fold: a .safetensors file or, "
                 "with --server, the name of a model on the server");
  app.add_option("--server", args.server_address,
                 "Use the denoisers of the server at this address, HOST:PORT or unix:PATH, instead "
                 "of training any");
  AddFlagWithDefault(app, "--seed", options.seed,
                     "Random seed for the denoisers, the classifiers and the augmentation");
  app.add_flag("--skip-distribution-check", args.denoiser.config.skip_distribution_check,
               "Accept bags whose features differ grossly from the others");
  AddDeviceFlags(app, options.device, options.thread_count);
  AddOverwriteFlag(app, args.denoiser.overwrite);
}

}  // namespace slideaug
