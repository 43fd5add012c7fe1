#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/client.h"
#include "client/trainer/cohort/cohort.h"
#include "client/trainer/experiment/augmentation_spec.h"
#include "client/trainer/experiment/classifier_identity.h"
#include "client/trainer/stats/comparison.h"
#include "client/trainer/stats/predictions.h"
#include "core/base/files.h"
#include "core/base/status.h"
#include "core/runtime/tensors.h"

namespace slideaug::trainer {

inline constexpr std::string_view kRunsDirectoryName = "runs";
// Suffixes of the directories of files that a trial derives from its model.
inline constexpr std::string_view kAttentionSuffix = "_attention";
inline constexpr std::string_view kGradientsSuffix = "_gradients";

// The options shared by the `mil`, `study` and `tiles` commands.
struct ExperimentOptions {
  CohortOptions cohort;
  Path output_directory;
  bool overwrite = false;
  std::vector<std::string> methods;  // Values of --augment. The first is the baseline.
  std::vector<double> label_fractions = {1};
  int repeat_count = 1;
  uint64_t seed = 0;
  Path shifted_directory;  // Copies of the test files from another scanner or stain.

  int max_epoch_count = 0;
  int early_stopping_epoch_count = 0;
  double learning_rate = 0;
  double weight_decay = 0;

  std::string server_address;
  std::string model_name;
  ClientOptions client;
  std::string device = "auto";
  int thread_count = 0;

  std::string command_line;  // Only for the report.
};

// The configuration of one training run. Trials that differ only in `method_index` use the same
// patients, initial weights and sample order.
struct Trial {
  Path GetOutputPath(std::string_view suffix) const {
    return absl::StrCat(output_prefix.string(), suffix);
  }
  Path GetModelPath() const { return GetOutputPath(".safetensors"); }

  int method_index = 0;  // Into ExperimentOptions::methods.
  double label_fraction = 1;
  int fold_index = 0;
  int repeat_index = 0;
  Fold partitions;  // The fold, subsampled to `label_fraction`.
  int training_patient_count = 0;
  uint64_t random_key = 0;
  Path output_prefix;
  c10::Device device = c10::kCPU;
  ClassifierIdentity identity;
};

// What determines a trial's classifier besides the Trial, the ExperimentOptions and the Cohort.
struct ClassifierInputs {
  std::string architecture;
  std::string digest;
  // The description that 0.3.0 hashed into a fingerprint. Its format must not change.
  std::string v1_signature;
  std::function<TensorMap()> compute_statistics;  // See ClassifierIdentity.
};

// Pairs of a test set's name and the predictions on it.
using TestResults = std::vector<std::pair<std::string, Predictions>>;

// Returns the client that all requests of a command must share, because it pins each of the
// server's models to one digest. Returns nullopt without --server.
std::optional<Client> CreateClient(const ExperimentOptions& options);

// Fails if no element of `specs` uses --server or --model although it is set. `uses_server` takes
// a method's name. Each of `model_methods` uses --model unless it has the setting "model".
absl::Status ValidateServerFlags(const ExperimentOptions& options,
                                 std::span<const AugmentationSpec> specs,
                                 absl::FunctionRef<bool(const std::string&)> uses_server,
                                 std::initializer_list<std::string_view> model_methods);

// Returns a trial for every combination of label fraction, fold, repeat and method. The samples of
// `cohort` must have their digests.
absl::StatusOr<std::vector<Trial>> CreateTrials(
    const ExperimentOptions& options, const Cohort& cohort,
    absl::FunctionRef<ClassifierInputs(const Trial&)> describe_inputs);

// Trials run concurrently and divide the CPU threads evenly, so `run_trial` must be thread-safe.
absl::StatusOr<std::vector<RunResult>> RunTrials(
    const ExperimentOptions& options, std::span<const Trial> trials,
    absl::FunctionRef<absl::StatusOr<TestResults>(const Trial&)> run_trial);

// Calls LoadShiftedCohort if --shifted is set.
absl::StatusOr<std::optional<Cohort>> LoadOptionalShiftedCohort(const ExperimentOptions& options,
                                                                SampleKind sample_kind,
                                                                Cohort& cohort);

// Returns the test samples of `trial` that have a file in `cohort`, which may be a shifted cohort.
std::vector<int> SelectTestSamples(const Trial& trial, const Cohort& cohort);

// `logits` has shape (samples, classes), in the order of `sample_indices`.
absl::StatusOr<Predictions> ToPredictions(const Cohort& cohort, std::span<const int> sample_indices,
                                          const at::Tensor& logits);

// Takes the same arguments as ToPredictions.
double ComputeMeanCrossEntropy(const Cohort& cohort, std::span<const int> sample_indices,
                               const at::Tensor& logits);

}  // namespace slideaug::trainer
