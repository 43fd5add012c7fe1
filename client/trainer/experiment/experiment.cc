#include "client/trainer/experiment/experiment.h"

#include <ATen/ops/cross_entropy_loss.h>
#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <nlohmann/json.hpp>
#include <ranges>
#include <tuple>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/command_line/progress_reporter.h"
#include "client/trainer/cohort/folds.h"
#include "client/trainer/tables/splits.h"
#include "core/base/digest.h"
#include "core/base/parallel.h"
#include "core/base/random.h"
#include "core/io/weights/sha256.h"
#include "core/runtime/aten.h"
#include "core/runtime/device.h"

namespace slideaug::trainer {

namespace {

// Part of the seed contract: this prefix and the fold index are hashed into each trial's key.
constexpr std::string_view kFoldKeyPrefix = "fold ";

// This many concurrent trials saturate a GPU.
constexpr int kMaxConcurrentGpuTrialCount = 4;

// A method text that is not a safe file name is replaced by its hash. The result must be stable,
// because a rerun finds its models and checkpoints by this name.
std::string GetMethodDirectoryName(const std::string& method) {
  std::string name = absl::StrReplaceAll(method, {{":", "_"}});
  static const RE2 safe_name_pattern(R"([a-z][\w.=-]{0,60})");
  if (RE2::FullMatch(name, safe_name_pattern)) return name;
  return absl::StrCat(name.substr(0, std::min<size_t>(name.find('_'), 60)), "_",
                      absl::Hex(DeriveRandomKey(0, method, 0)));
}

// The fields, their order and the separators must not change: the models and checkpoints of 0.3.0
// are reused only if their fingerprint matches.
std::string ComputeV1Fingerprint(const ExperimentOptions& options, const Cohort& cohort,
                                 const Trial& trial, const ClassifierInputs& inputs) {
  std::string hash_input = absl::StrJoin(
      std::tuple(inputs.architecture, inputs.v1_signature, options.methods[trial.method_index],
                 trial.random_key, options.max_epoch_count, options.early_stopping_epoch_count,
                 options.learning_rate, options.weight_decay, cohort.classes.size()),
      "/");
  for (const Partition partition : {kTraining, kValidation}) {
    for (const int sample_index : trial.partitions[partition]) {
      const Sample& sample = cohort.samples[sample_index];
      absl::StrAppend(&hash_input, "/", static_cast<int>(partition), sample.id, "/", sample.label);
    }
  }
  return ComputeSha256(hash_input);
}

ClassifierIdentity ComputeIdentity(const ExperimentOptions& options, const Cohort& cohort,
                                   const Trial& trial, const ClassifierInputs& inputs) {
  const std::string classes = nlohmann::json(cohort.classes).dump();
  DigestBuilder builder;
  builder.AddFields(inputs.architecture, inputs.digest, options.methods[trial.method_index],
                    trial.random_key, options.max_epoch_count, options.early_stopping_epoch_count,
                    options.learning_rate, options.weight_decay, classes);
  for (const Partition partition : {kTraining, kValidation}) {
    builder.AddFields(trial.partitions[partition].size());
    for (const int sample_index : trial.partitions[partition]) {
      const Sample& sample = cohort.samples[sample_index];
      builder.AddFields(sample.digest, sample.label);
      if (cohort.is_survival)
        builder.AddFields(sample.outcome.time, sample.outcome.has_event ? 1 : 0);
    }
  }
  return {.digest = builder.GetDigest(),
          .v1_fingerprint = ComputeV1Fingerprint(options, cohort, trial, inputs),
          .classes = classes,
          .compute_statistics = inputs.compute_statistics};
}

// The flags' range checks accept NaN.
absl::Status ValidateNumericOptions(const ExperimentOptions& options) {
  if (!std::isfinite(options.learning_rate) || !std::isfinite(options.weight_decay)) {
    return MakeInvalidArgumentError("--rate and --weight-decay must be finite; got ",
                                    options.learning_rate, " and ", options.weight_decay);
  }
  for (const double label_fraction : options.label_fractions) {
    if (std::isnan(label_fraction))
      return MakeInvalidArgumentError("--fractions values must be in (0, 1]; got nan");
    if (std::ranges::count(options.label_fractions, label_fraction) > 1) {
      return MakeInvalidArgumentError("--fractions values must be distinct; got ", label_fraction,
                                      " more than once");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<Client> CreateClient(const ExperimentOptions& options) {
  if (options.server_address.empty()) return std::nullopt;
  return Client(options.server_address, options.client);
}

absl::Status ValidateServerFlags(const ExperimentOptions& options,
                                 std::span<const AugmentationSpec> specs,
                                 absl::FunctionRef<bool(const std::string&)> uses_server,
                                 std::initializer_list<std::string_view> model_methods) {
  const auto uses_model_flag = [&](const AugmentationSpec& spec) {
    return std::ranges::contains(model_methods, spec.name) && !spec.options.contains("model");
  };
  if (!options.server_address.empty() &&
      std::ranges::none_of(specs, uses_server, &AugmentationSpec::name)) {
    return MakeInvalidArgumentError(
        "--server has no effect on --augment ", absl::StrJoin(options.methods, ","),
        "; omit it, or add the method ", absl::StrJoin(model_methods, " or "));
  }
  if (!options.model_name.empty() && std::ranges::none_of(specs, uses_model_flag)) {
    return MakeInvalidArgumentError(
        "--model applies only to the method ", absl::StrJoin(model_methods, " or "),
        " without the setting model=NAME; got --augment ", absl::StrJoin(options.methods, ","));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Trial>> CreateTrials(
    const ExperimentOptions& options, const Cohort& cohort,
    absl::FunctionRef<ClassifierInputs(const Trial&)> describe_inputs) {
  ABSL_RETURN_IF_ERROR(ValidateNumericOptions(options));
  ABSL_ASSIGN_OR_RETURN(const c10::Device device, ResolveDevice(options.device));
  std::vector<Trial> trials;
  for (const double label_fraction : options.label_fractions) {
    for (int fold_index = 0; fold_index < std::ssize(cohort.folds); ++fold_index) {
      for (int repeat_index = 0; repeat_index < options.repeat_count; ++repeat_index) {
        const uint64_t random_key =
            DeriveRandomKey(options.seed, absl::StrCat(kFoldKeyPrefix, fold_index), repeat_index);
        const Fold partitions =
            SubsamplePatients(cohort, cohort.folds[fold_index], label_fraction, random_key);
        const std::string run_name =
            absl::StrCat("labels-", label_fraction, "_fold-", fold_index, "_repeat-", repeat_index);
        for (const auto& [method_index, method] : std::views::enumerate(options.methods)) {
          trials.push_back({.method_index = static_cast<int>(method_index),
                            .label_fraction = label_fraction,
                            .fold_index = fold_index,
                            .repeat_index = repeat_index,
                            .partitions = partitions,
                            .training_patient_count = cohort.CountPatients(partitions[kTraining]),
                            .random_key = random_key,
                            .output_prefix = options.output_directory / kRunsDirectoryName /
                                             GetMethodDirectoryName(method) / run_name,
                            .device = device});
        }
      }
    }
  }
  for (Trial& trial : trials)
    trial.identity = ComputeIdentity(options, cohort, trial, describe_inputs(trial));
  return trials;
}

absl::StatusOr<std::vector<RunResult>> RunTrials(
    const ExperimentOptions& options, std::span<const Trial> trials,
    absl::FunctionRef<absl::StatusOr<TestResults>(const Trial&)> run_trial) {
  // A training step is too small for intra-op parallelism, so each thread runs a separate trial.
  const int thread_count = ResolveThreadCount(options.thread_count);
  const int concurrent_trial_count =
      std::min({thread_count, static_cast<int>(trials.size()),
                trials[0].device.is_cuda() ? kMaxConcurrentGpuTrialCount : thread_count});
  std::vector<TestResults> results_by_trial(trials.size());
  ProgressReporter progress("runs", std::ssize(trials));
  std::mutex progress_mutex;
  int64_t completed_count = 0;
  ABSL_RETURN_IF_ERROR(ParallelFor(
      std::ssize(trials), concurrent_trial_count, [&](int64_t trial_index) -> absl::Status {
        SetCurrentThreadParallelism(thread_count / concurrent_trial_count);
        ABSL_ASSIGN_OR_RETURN(results_by_trial[trial_index], run_trial(trials[trial_index]));
        const std::scoped_lock lock(progress_mutex);
        progress.ReportProgress(++completed_count);
        return absl::OkStatus();
      }));
  std::vector<RunResult> run_results;
  for (auto [trial, test_results] : std::views::zip(trials, results_by_trial)) {
    for (auto& [test_set, predictions] : test_results) {
      run_results.push_back({.test_set = test_set,
                             .label_fraction = trial.label_fraction,
                             .method = options.methods[trial.method_index],
                             .fold_index = trial.fold_index,
                             .repeat_index = trial.repeat_index,
                             .training_patient_count = trial.training_patient_count,
                             .predictions = std::move(predictions)});
    }
  }
  return run_results;
}

absl::StatusOr<std::optional<Cohort>> LoadOptionalShiftedCohort(const ExperimentOptions& options,
                                                                SampleKind sample_kind,
                                                                Cohort& cohort) {
  if (options.shifted_directory.empty()) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(Cohort shifted_cohort,
                        LoadShiftedCohort(options.shifted_directory, options.cohort.drop_missing,
                                          sample_kind, cohort));
  return shifted_cohort;
}

std::vector<int> SelectTestSamples(const Trial& trial, const Cohort& cohort) {
  std::vector<int> sample_indices = trial.partitions[kTest];
  std::erase_if(sample_indices, [&](int index) { return cohort.samples[index].path.empty(); });
  return sample_indices;
}

absl::StatusOr<Predictions> ToPredictions(const Cohort& cohort, std::span<const int> sample_indices,
                                          const at::Tensor& logits) {
  const at::Tensor probabilities = logits.to(at::kCPU, at::kDouble).softmax(1).contiguous();
  const double* data = probabilities.data_ptr<double>();
  Predictions predictions{.class_count = static_cast<int>(cohort.classes.size()),
                          .probabilities = {data, data + probabilities.numel()}};
  for (const auto [case_index, sample_index] : std::views::enumerate(sample_indices)) {
    const Sample& sample = cohort.samples[sample_index];
    if (std::isnan(predictions.GetProbabilities(case_index)[0])) {
      return absl::OutOfRangeError(sample.path.string() +
                                   ": the predicted probabilities are NaN; the logits overflowed");
    }
    predictions.ids.push_back(sample.id);
    predictions.patient_indices.push_back(sample.patient_index);
    predictions.labels.push_back(sample.label);
  }
  return predictions;
}

double ComputeMeanCrossEntropy(const Cohort& cohort, std::span<const int> sample_indices,
                               const at::Tensor& logits) {
  std::vector<int64_t> labels;
  for (const int sample_index : sample_indices)
    labels.push_back(cohort.samples[sample_index].label);
  return at::cross_entropy_loss(logits.cpu(), at::tensor(labels)).item<double>();
}

}  // namespace slideaug::trainer
