// The `mil` and `study` commands.

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "client/trainer/cohort/cohort.h"
#include "client/trainer/cohort/fold_directory.h"
#include "client/trainer/cohort/folds.h"
#include "client/trainer/experiment/augmentation_spec.h"
#include "client/trainer/experiment/batch_loader.h"
#include "client/trainer/experiment/classifier_training.h"
#include "client/trainer/experiment/description.h"
#include "client/trainer/experiment/experiment.h"
#include "client/trainer/experiment/run_directory.h"
#include "client/trainer/mil/amil_gradient.h"
#include "client/trainer/mil/attention_table.h"
#include "client/trainer/mil/bag_augmentation.h"
#include "client/trainer/mil/bag_distribution.h"
#include "client/trainer/mil/bag_store.h"
#include "client/trainer/mil/commands.h"
#include "client/trainer/mil/dropout_sampler.h"
#include "client/trainer/mil/feature_projection.h"
#include "client/trainer/mil/leakage.h"
#include "client/trainer/mil/mil_network.h"
#include "client/trainer/mil/mil_task.h"
#include "client/trainer/mil/view_averaging.h"
#include "client/trainer/mil/whitening_cache.h"
#include "client/trainer/report/report.h"
#include "client/trainer/stats/predictions.h"
#include "client/trainer/tables/splits.h"
#include "core/base/digest.h"
#include "core/base/files.h"
#include "core/base/output_writer.h"
#include "core/base/status.h"
#include "core/io/tables/csv_writer.h"
#include "core/io/weights/model_file.h"
#include "core/runtime/aten.h"
#include "core/runtime/tensors.h"

namespace slideaug::trainer {

namespace {

bool AveragesStoredViews(std::span<const BagAugmentation> augmentations) {
  return std::ranges::any_of(augmentations, [](const BagAugmentation& augmentation) {
    return !augmentation.GetAveraging(/*fold_index=*/0, /*seed=*/0).stored_views.empty();
  });
}

// Trains and evaluates one MIL classifier per trial. Thread-safe. The constructor's arguments must
// outlive the runner.
class MilTrialRunner {
 public:
  MilTrialRunner(const MilArgs& args, const Cohort& cohort,
                 const std::optional<Cohort>& shifted_cohort, const BagStore& store,
                 std::span<const BagAugmentation> augmentations, const OutputWriter& writer)
      : args_(args),
        cohort_(cohort),
        shifted_cohort_(shifted_cohort),
        store_(store),
        augmentations_(augmentations),
        writer_(writer) {}

  ClassifierInputs DescribeInputs(const Trial& trial) const {
    const BagAugmentation& augmentation = augmentations_[trial.method_index];
    std::string v1_signature = augmentation.GetDenoiserDigest(trial.fold_index);
    DigestBuilder builder;
    builder.AddFields(v1_signature, store_.encoder());
    for (const Partition partition : {kTraining, kValidation}) {
      for (const int sample_index : trial.partitions[partition]) {
        const BagStore::Summary& summary = store_.summary(sample_index);
        v1_signature += summary.identity.v1_fingerprint;
        if (augmentation.UsesDenoiser(trial.fold_index)) builder.AddFields(summary.random_key);
      }
    }
    for (const auto& [key, value] : GetAveraging(trial).GetMetadata())
      builder.AddFields(key, value);
    return {.architecture = args_.architecture,
            .digest = builder.GetDigest(),
            .v1_signature = std::move(v1_signature),
            .compute_statistics = [this, training_indices = trial.partitions[kTraining]] {
              return store_.ComputeStandardization(training_indices);
            }};
  }

  absl::StatusOr<TestResults> RunTrial(const Trial& trial) const {
    ABSL_ASSIGN_OR_RETURN(const ModelFile model, TrainModel(trial));
    ABSL_ASSIGN_OR_RETURN(const MilNetwork network, MilNetwork::FromModelFile(model, trial.device));
    ABSL_ASSIGN_OR_RETURN(const MilTask task, MilTask::FromModelFile(model));
    TestResults results;
    ABSL_ASSIGN_OR_RETURN(results.emplace_back(args_.scored_partition, Predictions()).second,
                          PredictTestBags(trial, network, task, /*use_shifted_bags=*/false));
    if (!shifted_cohort_) return results;
    ABSL_ASSIGN_OR_RETURN(results.emplace_back("shifted", Predictions()).second,
                          PredictTestBags(trial, network, task, /*use_shifted_bags=*/true));
    return results;
  }

 private:
  ViewAveraging GetAveraging(const Trial& trial) const {
    return augmentations_[trial.method_index].GetAveraging(trial.fold_index, args_.experiment.seed);
  }

  absl::StatusOr<LoadedBag> ReadShiftedBag(int sample_index) const {
    const Sample& sample = shifted_cohort_->samples[sample_index];
    ABSL_ASSIGN_OR_RETURN(
        LoadedBag bag, LoadedBag::ReadFromFile(sample.path, AveragesStoredViews(augmentations_)));
    if (bag.ComputeEvaluationDigest() == sample.digest) return bag;
    return absl::AbortedError(sample.path.string() +
                              ": the file changed during the run; run the command again");
  }

  absl::StatusOr<Predictions> PredictTestBags(const Trial& trial, const MilNetwork& network,
                                              const MilTask& task, bool use_shifted_bags) const {
    const Cohort& cohort = use_shifted_bags ? *shifted_cohort_ : cohort_;
    const std::vector<int> sample_indices = SelectTestSamples(trial, cohort);
    const ViewAveraging averaging = GetAveraging(trial);
    std::vector<at::Tensor> probabilities;
    for (const int sample_index : sample_indices) {
      const Sample& sample = cohort.samples[sample_index];
      ABSL_ASSIGN_OR_RETURN(
          const LoadedBag bag,
          use_shifted_bags
              ? ReadShiftedBag(sample_index)
              : store_.LoadBag(sample_index, /*load_views=*/!averaging.stored_views.empty()));
      ABSL_ASSIGN_OR_RETURN(
          const BagPrediction prediction,
          AnnotateStatus(sample.path.string(), PredictBag(network, task, bag, averaging)));
      probabilities.push_back(prediction.probabilities);
      if (args_.is_study || use_shifted_bags) continue;
      ABSL_RETURN_IF_ERROR(
          WriteTextFile(writer_, trial.GetOutputPath(kAttentionSuffix) / (sample.id + ".csv"),
                        GetTrialFileOrigin(),
                        FormatAttentionTable(bag, prediction.attention, task.output_names())));
    }
    return task.BuildPredictions(cohort, sample_indices, at::stack(probabilities));
  }

  // If test predictions are averaged over stored views, so are the validation logits. Otherwise
  // training would stop when the loss of the original bags alone stops improving.
  double ComputeValidationLoss(const Trial& trial, const MilNetwork& network, const MilTask& task,
                               WhiteningCache& whitening_cache) const {
    const c10::InferenceMode inference_mode;
    std::vector<at::Tensor> logits;
    std::vector<at::Tensor> targets;
    const std::set<View> averaged_views = GetAveraging(trial).stored_views;
    for (const int sample_index : trial.partitions[kValidation]) {
      const LoadedBag bag =
          GetValueOrThrow(store_.LoadBag(sample_index, /*load_views=*/!averaged_views.empty()));
      std::vector<at::Tensor> bag_logits;
      const auto add_logits = [&](const at::Tensor& features) {
        bag_logits.push_back(network.RunForwardPass(features.to(trial.device)).logits);
      };
      add_logits(whitening_cache.WhitenBag(sample_index, bag.features));
      for (const auto& [view, features] : bag.views) {
        if (averaged_views.contains(view)) add_logits(features);
      }
      logits.push_back(bag_logits.size() == 1 ? bag_logits[0] : at::stack(bag_logits).mean(0));
      targets.push_back(task.EncodeTarget(cohort_.samples[sample_index]));
    }
    return task.ComputeLoss(at::stack(logits).cpu(), at::stack(targets)).mean().item<double>();
  }

  // Returns a spec without `steps_per_epoch` and the two loss functions.
  ClassifierSpec CreateSpec(const Trial& trial, const MilTask& task) const {
    const std::vector<int>& training_indices = trial.partitions[kTraining];
    const TensorMap whitening = augmentations_[trial.method_index].GetWhitening(trial.fold_index);
    ClassifierSpec spec{
        .initial_weights = MilNetwork::InitializeWeights(args_.architecture, store_.width(),
                                                         task.GetOutputCount(), trial.random_key),
        .fixed_tensors = store_.ComputeStandardization(training_indices),
        .kind = std::string(MilNetwork::kKind),
        .architecture = MilNetwork::FormatArchitecture(args_.architecture, !whitening.empty(),
                                                       task.IsSurvival())};
    for (const char* name : {"classify.bias", "classify_rows.bias"}) {
      if (spec.initial_weights.contains(name))
        spec.initial_weights[name] = task.ComputeInitialBias(cohort_, training_indices);
    }
    spec.fixed_tensors.insert_range(whitening);
    spec.compute_metadata = [&] {
      auto metadata = BagDistribution::ComputeClassifierMetadata(
          std::ssize(training_indices), [&](int64_t index) {
            return GetValueOrThrow(store_.LoadBag(training_indices[index])).features;
          });
      metadata["encoder"] = store_.encoder();
      metadata.merge(task.GetMetadata());
      metadata.merge(GetAveraging(trial).GetMetadata());
      return metadata;
    };
    return spec;
  }

  absl::StatusOr<ModelFile> TrainModel(const Trial& trial) const {
    const BagAugmentation& augmentation = augmentations_[trial.method_index];
    const MilTask task = MilTask::FromCohort(cohort_, trial.partitions[kTraining]);
    BatchLoader<BagAugmentation::StepInputs> loader(
        trial, /*batch_size=*/1,
        [&](std::span<const int> sample_indices, int64_t epoch, int64_t /*step*/) {
          return augmentation.FetchInputs(trial, sample_indices[0], epoch);
        },
        augmentation.NeedsPrefetching(trial.fold_index));
    ClassifierSpec spec = CreateSpec(trial, task);
    spec.steps_per_epoch = loader.steps_per_epoch();
    // Either the cache or the network has the whitening.
    const bool whitens_first =
        trial.device.is_cpu() && augmentation.OnlyShiftsBags(trial.fold_index);
    WhiteningCache whitening_cache(whitens_first ? spec.fixed_tensors : TensorMap());
    const TensorMap fixed_tensors = whitens_first
                                        ? store_.ComputeStandardization(trial.partitions[kTraining])
                                        : ToDevice(spec.fixed_tensors, trial.device);
    const auto create_network = [&](TensorMap weights) {
      weights.insert_range(fixed_tensors);
      return MilNetwork(args_.architecture, std::move(weights));
    };
    BagAugmentation::EpochInputs epoch_inputs = {trial, task, spec.fixed_tensors.at("input.scale")};
    int64_t current_epoch = -1;
    // Created in the first step. They share the optimizer's weights, which are updated in place.
    std::optional<MilNetwork> network;
    std::optional<AmilGradient> amil_gradient;
    spec.compute_training_loss = [&](const TensorMap& weights, int64_t step, uint64_t random_key) {
      if (!network) {
        network = create_network(weights);
        if (AmilGradient::IsSupported(args_.architecture, trial.device))
          amil_gradient.emplace(weights, task);
      }
      if (const int64_t epoch = step / spec.steps_per_epoch;
          std::exchange(current_epoch, epoch) != epoch) {
        const at::Tensor shifts = GetValueOrThrow(augmentation.FetchSiteShifts(trial, epoch));
        if (shifts.defined()) epoch_inputs.site_shifts = whitening_cache.WhitenShifts(shifts);
      }
      BagAugmentation::StepInputs inputs = GetValueOrThrow(loader.GetBatch(step));
      inputs.bag.features = whitening_cache.WhitenBag(inputs.sample_index, inputs.bag.features);
      // The complemented key makes the augmentation's random numbers independent of dropout's.
      auto [bags, target] = augmentation.CreateExample(inputs, epoch_inputs, ~random_key);
      if (bags.size() > 1) target.div_(std::ssize(bags));
      DropoutSampler dropout(trial.device, random_key);
      at::Tensor total_loss;
      if (amil_gradient) {
        for (at::Tensor& features : bags) features = network->NormalizeRows(features);
        amil_gradient->SetGradients(bags, target, dropout);
        return total_loss;
      }
      for (const at::Tensor& features : bags) {
        const at::Tensor loss =
            network->ComputeLoss(task, network->RunForwardPass(features.to(trial.device), &dropout),
                                 target.to(trial.device));
        total_loss = total_loss.defined() ? total_loss + loss : loss;
      }
      return total_loss;
    };
    spec.compute_validation_loss = [&](const TensorMap& weights) {
      return ComputeValidationLoss(trial, create_network(weights), task, whitening_cache);
    };
    return TrainClassifier(args_.experiment, trial, spec);
  }

  const MilArgs& args_;
  const Cohort& cohort_;
  const std::optional<Cohort>& shifted_cohort_;
  const BagStore& store_;
  std::span<const BagAugmentation> augmentations_;
  const OutputWriter& writer_;
};

// Sets the digests of the shifted bags. An invalid bag fails the command before any training.
absl::Status ValidateShiftedBags(const BagStore& store, bool load_views, Cohort& shifted_cohort,
                                 Cohort& cohort) {
  std::set<std::string> ids_without_views;
  for (Sample& sample : shifted_cohort.samples) {
    if (sample.path.empty()) continue;
    ABSL_ASSIGN_OR_RETURN(const LoadedBag bag, LoadedBag::ReadFromFile(sample.path, load_views));
    ABSL_RETURN_IF_ERROR(store.ValidateExternalBag(sample.path, bag));
    sample.digest = bag.ComputeEvaluationDigest();
    if (load_views && bag.views.empty()) ids_without_views.insert(sample.id);
  }
  if (!ids_without_views.empty()) {
    cohort.notes.push_back(
        {absl::StrCat(ids_without_views.size(), " shifted bags have no stored views"),
         ids_without_views, ", so their predictions are not averaged"});
  }
  return absl::OkStatus();
}

// Returns the default value of --augment. Adds a note to `cohort` for each method that a study has
// to omit.
std::vector<std::string> SelectDefaultMethods(const MilArgs& args, const BagStore& store,
                                              Cohort& cohort) {
  const bool has_server = !args.experiment.server_address.empty();
  const bool has_default = has_server || store.CountBagsWithViews() == std::ssize(cohort.samples);
  if (!args.is_study) return {has_default ? "default" : "none"};
  std::vector<std::string> methods = {"none", "noise", "dropout", "mixup", "pseudo-bags"};
  if (BagAugmentation::Create({.name = "patch"}, cohort, store, {}).ok()) {
    methods.emplace_back("patch");
  } else {
    cohort.notes.emplace_back("the patch method is omitted because the bags have no stored views");
  }
  if (has_default) {
    methods.emplace_back("default");
  } else {
    cohort.notes.emplace_back("the default method is omitted because --server is not set");
  }
  return methods;
}

// Skips the methods that may use the server if there is none yet, as with --write-folds.
absl::StatusOr<std::vector<BagAugmentation>> CreateAugmentations(
    const MilArgs& args, std::span<const AugmentationSpec> specs, const BagStore& store,
    Cohort& cohort) {
  const BagAugmentation::ServerOptions server = {
      .client = CreateClient(args.experiment),
      .model_name = args.experiment.model_name,
      .skip_distribution_check = args.skip_distribution_check};
  std::vector<BagAugmentation> augmentations;
  for (const AugmentationSpec& spec : specs) {
    if (!args.folds_directory.empty() && BagAugmentation::MayUseServer(spec.name)) {
      ABSL_RETURN_IF_ERROR(BagAugmentation::ValidateServerMethod(spec));
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(BagAugmentation augmentation,
                          BagAugmentation::Create(spec, cohort, store, server));
    if (server.client && spec.text == "default" && !augmentation.UsesDenoiser(/*fold_index=*/0) &&
        augmentation.GetWhitening(/*fold_index=*/0).empty()) {
      cohort.notes.emplace_back(
          "the default method uses the bags' stored views instead of the server's model; "
          "default:no-views uses the model");
    }
    augmentations.push_back(std::move(augmentation));
  }
  if (const int64_t count = store.CountBagsWithViews();
      count > 0 && count < std::ssize(cohort.samples) &&
      std::ranges::contains(specs, "default", &AugmentationSpec::name)) {
    cohort.notes.emplace_back(absl::StrCat("the default method uses no stored views, because only ",
                                           count, " of ", cohort.samples.size(),
                                           " bags have them"));
  }
  return augmentations;
}

// Replaces the test partition of each trial with the entire validation partition of its fold.
absl::Status SelectValidationForScoring(const Cohort& cohort, std::span<Trial> trials) {
  for (Trial& trial : trials) {
    trial.partitions[kTest] = cohort.folds[trial.fold_index][kValidation];
    ABSL_RETURN_IF_ERROR(AnnotateStatus(absl::StrCat("--test-on val: fold ", trial.fold_index),
                                        ValidateFold(cohort, trial.partitions)));
  }
  return absl::OkStatus();
}

StudyDescription DescribeStudy(const MilArgs& args, std::span<const Trial> trials,
                               const BagStore& store,
                               std::span<const BagAugmentation> augmentations) {
  StudyDescription description = DescribeExperiment(args.experiment, SampleKind::kBag, trials);
  for (const BagAugmentation& augmentation : augmentations)
    description.methods.push_back(augmentation.DescribeMethod());
  description.classifier = absl::StrCat(
      "A multiple instance learning network (", args.architecture,
      "), which weights the tiles of a slide by learned attention and predicts from their weighted "
      "features. It is trained with Adam, on one slide in each step.");
  description.settings.insert(
      description.settings.begin(),
      {{"Classifier architecture", args.architecture},
       {"Encoder", store.encoder().empty() ? "Not recorded in the bags" : store.encoder()},
       {"Features per tile", absl::StrCat(store.width())}});
  return description;
}

}  // namespace

absl::Status RunMilCommand(MilArgs args) {
  ExperimentOptions& options = args.experiment;
  ABSL_ASSIGN_OR_RETURN(std::vector<AugmentationSpec> specs,
                        ParseAugmentationSpecs(options.methods));
  // The default methods use the server whenever there is one.
  if (!specs.empty()) {
    ABSL_RETURN_IF_ERROR(
        ValidateServerFlags(options, specs, BagAugmentation::MayUseServer, {"default", "augdiff"}));
  }
  const bool scores_validation = args.scored_partition == kPartitionNames[kValidation];
  if (scores_validation && !options.shifted_directory.empty())
    return MakeInvalidArgumentError("--shifted scores test patients, so it excludes --test-on val");
  ABSL_ASSIGN_OR_RETURN(Cohort cohort, LoadCohort(options.cohort, SampleKind::kBag));
  ABSL_ASSIGN_OR_RETURN(std::optional<Cohort> shifted_cohort,
                        LoadOptionalShiftedCohort(options, SampleKind::kBag, cohort));
  ABSL_ASSIGN_OR_RETURN(const OutputWriter writer, LockRunDirectory(options, cohort));
  ABSL_ASSIGN_OR_RETURN(
      const BagStore store,
      BagStore::Create(cohort, {.cache_bytes = args.folds_directory.empty() ? args.cache_bytes : 0,
                                .thread_count = options.thread_count,
                                .skip_distribution_check = args.skip_distribution_check}));
  ABSL_RETURN_IF_ERROR(ValidateNoDuplicateBags(cohort, store));
  if (specs.empty()) {
    options.methods = SelectDefaultMethods(args, store, cohort);
    ABSL_ASSIGN_OR_RETURN(specs, ParseAugmentationSpecs(options.methods));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<BagAugmentation> augmentations,
                        CreateAugmentations(args, specs, store, cohort));
  if (shifted_cohort) {
    ABSL_RETURN_IF_ERROR(
        ValidateShiftedBags(store, AveragesStoredViews(augmentations), *shifted_cohort, cohort));
  }
  if (!args.folds_directory.empty()) {
    ABSL_RETURN_IF_ERROR(WriteFolds(cohort, args.folds_directory, options.overwrite));
    // `slideaug study` compares these with the patients of its reference.
    return WriteFile(args.folds_directory / "patients.txt", {absl::StrJoin(cohort.patients, "\n")});
  }
  const MilTrialRunner runner(args, cohort, shifted_cohort, store, augmentations, writer);
  const auto describe_inputs = [&](const Trial& trial) { return runner.DescribeInputs(trial); };
  ABSL_ASSIGN_OR_RETURN(std::vector<Trial> trials, CreateTrials(options, cohort, describe_inputs));
  if (scores_validation) {
    ABSL_RETURN_IF_ERROR(SelectValidationForScoring(cohort, trials));
  }
  ABSL_ASSIGN_OR_RETURN(const OutputOrigin origin,
                        ValidateRunDirectory(writer, options, trials, cohort, shifted_cohort,
                                             scores_validation ? args.scored_partition : ""));
  PrintCohort(cohort);

  Report report{.cohort = cohort, .description = DescribeStudy(args, trials, store, augmentations)};
  ABSL_ASSIGN_OR_RETURN(report.feature_projections,
                        ProjectFeatures(options, cohort, store, augmentations));
  const auto run_trial = [&](const Trial& trial) { return runner.RunTrial(trial); };
  ABSL_ASSIGN_OR_RETURN(report.results, RunTrials(options, trials, run_trial));
  return WriteReport(report, writer, origin, options.output_directory);
}

}  // namespace slideaug::trainer
