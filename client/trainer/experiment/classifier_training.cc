#include "client/trainer/experiment/classifier_training.h"

#include <filesystem>
#include <iostream>
#include <string_view>

#include "client/trainer/tables/splits.h"
#include "core/base/files.h"
#include "core/training/training_run.h"

namespace slideaug::trainer {

namespace {

absl::Status TrainAndSaveModel(const ExperimentOptions& options, const Trial& trial,
                               const ClassifierSpec& spec) {
  TrainingRun run(trial.GetModelPath(),
                  {.seed = trial.random_key,
                   .max_step_count = options.max_epoch_count * spec.steps_per_epoch,
                   .on_note = [](std::string_view lines) { std::cerr << lines; }});
  ABSL_RETURN_IF_ERROR(
      run.LoadCheckpoint(trial.identity.v1_fingerprint, trial.identity.digest).status());
  Optimizer optimizer(spec.initial_weights, trial.device,
                      {.learning_rate = options.learning_rate,
                       .weight_decay = options.weight_decay,
                       .algorithm = spec.algorithm,
                       .stabilize_updates = false});
  const TrainingRun::Objective objective = {
      .compute_loss =
          [&](uint64_t random_key) {
            return spec.compute_training_loss(optimizer.weights(), optimizer.step_count(),
                                              random_key);
          },
      .compute_validation_error =
          [&] { return spec.compute_validation_loss(optimizer.averaged_weights()); },
      .steps_per_validation = spec.steps_per_epoch,
      .early_stopping_step_count = options.early_stopping_epoch_count * spec.steps_per_epoch,
      .allow_initial_weights = false};
  ABSL_ASSIGN_OR_RETURN(TensorMap weights, run.TrainWeights(optimizer, objective));
  weights.insert(spec.fixed_tensors.begin(), spec.fixed_tensors.end());
  ModelFile model{.metadata = spec.compute_metadata(), .tensors = ToArrays(weights)};
  model.metadata.insert({{"kind", spec.kind}, {"architecture", spec.architecture}});
  trial.identity.AddToMetadata(model);
  // The files of a model that is being replaced would be mistaken for those of the new one.
  if (std::filesystem::exists(trial.GetModelPath())) {
    for (const std::string_view suffix : {kAttentionSuffix, kGradientsSuffix})
      std::filesystem::remove_all(trial.GetOutputPath(suffix));
  }
  // Stored in the model's provenance.
  const std::string data_description = absl::StrCat(
      trial.partitions[kTraining].size(), " training and ", trial.partitions[kValidation].size(),
      " validation samples, ", spec.steps_per_epoch, " steps an epoch");
  return run.WriteModel(std::move(model), data_description).status();
}

}  // namespace

absl::StatusOr<ModelFile> TrainClassifier(const ExperimentOptions& options, const Trial& trial,
                                          const ClassifierSpec& spec) {
  absl::StatusOr<ModelFile> stored_model = ReadModelFile(trial.GetModelPath(), DigestMode::kSkip);
  if (stored_model.ok() && trial.identity.Matches(*stored_model)) return stored_model;
  ABSL_RETURN_IF_ERROR(TrainAndSaveModel(options, trial, spec));
  return ReadModelFile(trial.GetModelPath(), DigestMode::kSkip);
}

}  // namespace slideaug::trainer
