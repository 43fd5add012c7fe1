// Declares the commands and flags of slideaug-trainer.

#include <CLI/CLI.hpp>
#include <string>
#include <utility>
#include <vector>

#include "client/command_line/common_flags.h"
#include "client/command_line/program.h"
#include "client/trainer/cohort/cohort.h"
#include "client/trainer/cohort/fold_directory.h"
#include "client/trainer/experiment/experiment.h"
#include "client/trainer/mil/commands.h"
#include "client/trainer/mil/mil_network.h"
#include "client/trainer/mil/view_averaging.h"
#include "client/trainer/report/report.h"
#include "client/trainer/tiles/commands.h"
#include "core/base/files.h"
#include "core/base/status.h"
#include "core/runtime/process_settings.h"

namespace slideaug::trainer {

namespace {

void AddSurvivalFlags(CLI::App& app, ColumnOverrides& overrides, CLI::Option* label_flag) {
  for (CLI::Option* flag :
       {app.add_option(
            "--time-column", overrides.time,
            "Name of the column of survival times; default: time, survival_months or a similar "
            "name. A table with survival columns and no label column defines a survival task"),
        app.add_option("--event-column", overrides.event,
                       "Name of the column in which 1 denotes an event and 0 a censored patient; "
                       "default: event"),
        app.add_option("--censorship-column", overrides.censorship,
                       "Name of the column in which 1 denotes a censored patient and 0 an event; "
                       "default: censorship")})
    flag->needs("--labels")->excludes(label_flag)->excludes("--classes");
}

void AddCohortFlags(CLI::App& app, CohortOptions& options, SampleKind sample_kind) {
  const bool has_bags = sample_kind == SampleKind::kBag;
  app.add_option(has_bags ? "bags" : "tiles", options.root,
                 has_bags ? "Directory of feature bags, searched recursively"
                          : "Directory of tile images, searched recursively")
      ->required();
  app.add_option("--labels", options.label_paths,
                 "CSV, TSV or .xlsx table of slide IDs and labels, or a slide table and a patient "
                 "table; required unless the --splits tables have labels");
  CLI::Option* splits_flag =
      app.add_option("--splits", options.split_paths,
                     "Tables that assign slides to train, val and test, or a directory of such "
                     "tables; by default, stratified folds are generated");
  ColumnOverrides& overrides = options.tables.column_overrides;
  app.add_option("--id-column", overrides.id,
                 "Name of the column of slide or tile IDs; default: path, slide_id, filename or a "
                 "similar name");
  CLI::Option* label_flag = app.add_option("--label-column", overrides.label,
                                           "Name of the column of class labels; default: label");
  app.add_option("--patient-column", overrides.patient,
                 "Name of the column of patient IDs; default: case_id, patient_id, patient or a "
                 "similar name");
  app.add_option("--site-column", overrides.site,
                 "Name of the column of sites; default: site, hospital or a similar name");
  AddListFlag(
      app, "--classes", options.tables.classes,
      "Comma-separated labels to keep; slides with other labels are excluded; default: all");
  if (has_bags) AddSurvivalFlags(app, overrides, label_flag);
  app.add_flag("--drop-missing", options.drop_missing,
               "Exclude listed slides that lack an ID, a file, rows, a label, a patient or the "
               "site for --by-site, instead of failing");
  app.add_flag("--drop-shared", options.drop_shared,
               "If a patient is in several partitions of a split, keep the patient only in test, "
               "or otherwise in val, instead of failing")
      ->needs(splits_flag);
  AddFlagWithDefault(app, "--folds", options.fold_count,
                     "Number of cross-validation folds to generate")
      ->check(CLI::Range(2, 100))
      ->excludes(splits_flag);
  app.add_flag("--by-site", options.group_by_site,
               "Hold out whole sites for testing; by default, folds are split by patient")
      ->excludes(splits_flag);
  app.add_option("--fold-seed", options.fold_seed,
                 "Random seed for generated folds and validation partitions")
      ->default_str("0");
}

void AddSkipDistributionCheckFlag(CLI::App& app, bool& skip_distribution_check) {
  app.add_flag("--skip-distribution-check", skip_distribution_check,
               "Accept bags whose features differ grossly from the training features, as those of "
               "another encoder do");
}

// The help texts that differ between the training commands.
struct ExperimentHelp {
  std::string methods;
  std::string model;
};

void AddExperimentFlags(CLI::App& app, ExperimentOptions& options, SampleKind sample_kind,
                        const ExperimentHelp& help) {
  AddCohortFlags(app, options.cohort, sample_kind);
  app.add_option("--out", options.output_directory,
                 "Output directory for the models and the report; rerun the same command to resume "
                 "after an interruption")
      ->required();
  AddOverwriteFlag(app, options.overwrite);
  AddListFlag(app, "--augment", options.methods,
              "Comma-separated augmentation methods; the first is the baseline for the others. " +
                  help.methods);
  CLI::Option* server_flag = app.add_option(
      "--server", options.server_address,
      "Address of the slideaug server, as HOST:PORT or unix:PATH; by default, no server "
      "is used");
  app.add_option("--model", options.model_name, help.model)->needs(server_flag);
  AddClientFlags(app, options.client);
  AddFlagWithDefault(app, "--fractions", options.label_fractions,
                     "Comma-separated fractions of the training and validation patients to use; "
                     "each fraction is a separate experiment")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(0.001, 1.0));
  AddFlagWithDefault(app, "--repeats", options.repeat_count,
                     "Number of training runs per fold and method, each with a different seed")
      ->check(CLI::Range(1, 1000));
  AddFlagWithDefault(app, "--seed", options.seed,
                     "Random seed for the initial weights, the sample order, the --fractions "
                     "subsets and the augmentation");
  app.add_option("--shifted", options.shifted_directory,
                 "Directory that has the test files from another scanner or stain, under the same "
                 "names; evaluated as an additional test set");
  AddFlagWithDefault(app, "--epochs", options.max_epoch_count, "Maximum number of training epochs")
      ->check(CLI::Range(1, 100'000));
  AddFlagWithDefault(app, "--patience", options.early_stopping_epoch_count,
                     "Stop training after this many epochs without a lower validation loss")
      ->check(CLI::Range(1, 100'000));
  AddFlagWithDefault(app, "--rate", options.learning_rate, "Learning rate")
      ->check(CLI::PositiveNumber);
  AddFlagWithDefault(app, "--weight-decay", options.weight_decay,
                     "Coefficient of the L2 penalty on the weights")
      ->check(CLI::NonNegativeNumber);
  AddDeviceFlags(app, options.device, options.thread_count);
}

void AddMilFlags(CLI::App& app, MilArgs& args) {
  AddExperimentFlags(
      app, args.experiment, SampleKind::kBag,
      {.methods = absl::StrCat("Methods: none, default, noise, dropout, mixup, pseudo-bags, patch, "
                               "augdiff. Settings follow "
                               "colons, as in default:no-whitening. Default: ",
                               args.is_study
                                   ? "every method that the bags and --server allow, except augdiff"
                                   : "default with --server or stored views, otherwise none"),
       .model = "Name of the server's denoiser, in which {fold} is replaced by the fold index and "
                "{method} by default or augdiff; "
                "required if the server has several denoisers"});
  AddFlagWithDefault(app, "--test-on", args.scored_partition,
                     "Partition on which to score the models; use val to choose settings without "
                     "scoring any test patient")
      ->check(CLI::IsMember({"test", "val"}));
  AddFlagWithDefault(app, "--arch", args.architecture, "Architecture of the MIL classifier")
      ->check(CLI::IsMember(std::vector<std::string>(MilNetwork::kArchitectures.begin(),
                                                     MilNetwork::kArchitectures.end())));
  app.add_option("--cache", args.cache_bytes,
                 "Memory limit for cached bags, in bytes or with a unit; uncached bags are read "
                 "from disk at every step; default: 4GiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  AddSkipDistributionCheckFlag(app, args.skip_distribution_check);
}

void AddStudyFlags(CLI::App& app, MilArgs& args) {
  args.is_study = true;
  args.experiment.label_fractions = {0.25, 0.5, 1};
  args.experiment.repeat_count = 3;
  AddMilFlags(app, args);
  // Hidden: `slideaug study` uses it to get the folds before it fits their denoisers.
  app.add_option("--write-folds", args.folds_directory)->group("");
  // Hidden: `slideaug study` passes the command that the user typed.
  app.add_option("--report-command", args.experiment.command_line)->group("");
}

void AddTilesFlags(CLI::App& app, TilesArgs& args) {
  AddExperimentFlags(
      app, args.experiment, SampleKind::kTile,
      {.methods = "Methods: none, default, or a view such as style, stain, macenko or "
                  "composed+style@p=0.3. Settings follow colons, as in style:0.8 or "
                  "stain:test-views=8. Default: default with --server, otherwise none",
       .model = "Name of the server's style model; required if the server has several"});
  AddFlagWithDefault(app, "--arch", args.network_name,
                     "Pretrained timm network to fine-tune: mobilenetv2_100, resnet18, resnet50, "
                     "or a directory that contains such a model");
  AddFlagWithDefault(app, "--input-size", args.input_size,
                     "Side length, in pixels, to which tiles are resized")
      ->check(CLI::Range(32, 1024));
  AddFlagWithDefault(app, "--batch", args.batch_size, "Number of tiles per training step")
      ->check(CLI::Range(2, 1024));
  app.add_option("--reference", args.stain_reference_path,
                 "Tile image to whose stains macenko and reinhard normalise; default: each "
                 "method's built-in reference");
  app.add_flag("--stylised-test", args.run_stylised_test,
               "Also evaluate on stylised test tiles; requires --server");
  app.add_flag("--low-pass", args.run_low_pass_test,
               "Also evaluate on low-pass filtered test tiles, at 11 cutoff frequencies");
  AddFlagWithDefault(app, "--gradient-maps", args.gradient_map_count,
                     "Number of test tiles per run for which to write an integrated-gradients map")
      ->check(CLI::NonNegativeNumber);
}

void AddPredictFlags(CLI::App& app, PredictArgs& args) {
  app.add_option("bags", args.bags_path,
                 "Feature bag file, or a directory of bags that is searched recursively")
      ->required();
  app.add_option("--model", args.model_path,
                 "Classifier (.safetensors) written by the mil or study command")
      ->required();
  app.add_option("--out", args.output_directory,
                 "Output directory for predictions.csv and the attention weights of each bag")
      ->required();
  AddOverwriteFlag(app, args.overwrite);
  AddFlagWithDefault(app, "--average", args.averaging,
                     "Stored views over which to average each prediction: auto (those that the "
                     "classifier was evaluated with), stored (all of a bag's) or none")
      ->check(CLI::IsMember({"auto", "stored", "none"}));
  CLI::Option* server_flag =
      app.add_option("--server", args.server_address,
                     "Address of a slideaug server, as HOST:PORT or unix:PATH; averages each "
                     "prediction over generated views instead of stored ones");
  app.add_option("--denoiser", args.denoiser_name,
                 "Name of the server's denoiser; required if the server has several")
      ->needs(server_flag);
  app.add_option("--draws", args.draw_count,
                 "Number of generated views; default: the number that the classifier was evaluated "
                 "with, otherwise 8")
      ->check(CLI::Range(1, kMaxGeneratedViewCount))
      ->needs(server_flag);
  AddFlagWithDefault(app, "--seed", args.seed, "Random seed for the generated views")
      ->needs(server_flag);
  AddClientFlags(app, args.client);
  AddSkipDistributionCheckFlag(app, args.skip_distribution_check);
  AddDeviceFlags(app, args.device, args.thread_count);
}

struct FoldsArgs {
  CohortOptions cohort;
  Path output_directory;
  bool overwrite = false;
};

void AddFoldsFlags(CLI::App& app, FoldsArgs& args) {
  AddCohortFlags(app, args.cohort, SampleKind::kBag);
  app.add_option("--out", args.output_directory,
                 "Output directory for each fold's split table, and for the links to its training "
                 "bags and their sites")
      ->required();
  AddOverwriteFlag(app, args.overwrite);
}

absl::Status RunFoldsCommand(const FoldsArgs& args) {
  ABSL_ASSIGN_OR_RETURN(const Cohort cohort, LoadCohort(args.cohort, SampleKind::kBag));
  PrintCohort(cohort);
  return WriteFolds(cohort, args.output_directory, args.overwrite);
}

int RunProgram(int argc, char** argv) {
  Program program("slideaug-trainer",
                  "Train slide and tile classifiers with augmentation from a slideaug server, and "
                  "compare augmentation methods");
  // Gives a training command this process's command line, unless --report-command is set.
  const auto add_command_line = [&](auto run_command) {
    return [&program, run_command](auto args) {
      std::string& command_line = args.experiment.command_line;
      if (command_line.empty()) command_line = program.command_line();
      return run_command(std::move(args));
    };
  };
  program.AddCommand("mil", "Train a multiple instance learning (MIL) classifier on feature bags",
                     "bags --labels labels.csv --out run --server localhost:50051", AddMilFlags,
                     add_command_line(RunMilCommand));
  program.AddCommand(
      "study", "Compare bag augmentation methods by cross-validating MIL classifiers",
      "bags --labels labels.csv --out study --server localhost:50051 --model 'fold-{fold}'",
      AddStudyFlags, add_command_line(RunMilCommand));
  program.AddCommand(
      "tiles", "Train a tile classifier on tile images",
      "tiles --labels labels.csv --out run --server localhost:50051 --augment none,stain,style",
      AddTilesFlags, add_command_line(RunTilesCommand));
  program.AddCommand("folds", "Validate the tables, then write each fold's split and training bags",
                     "bags --labels labels.csv --out folds", AddFoldsFlags, RunFoldsCommand);
  program.AddCommand(
      "predict", "Predict the class or survival of bags with a trained MIL classifier",
      "new_bags --model amil.safetensors --out predicted", AddPredictFlags, RunPredictCommand);
  return program.Run(argc, argv);
}

}  // namespace
}  // namespace slideaug::trainer

// NOLINTNEXTLINE(bugprone-exception-escape): throws only if a flag definition above is invalid.
int main(int argc, char** argv) {
  slideaug::ConfigureLibTorchForProcess();
  return slideaug::trainer::RunProgram(argc, argv);
}
