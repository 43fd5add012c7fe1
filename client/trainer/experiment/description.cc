#include "client/trainer/experiment/description.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace slideaug::trainer {

StudyDescription DescribeExperiment(const ExperimentOptions& options, SampleKind sample_kind,
                                    std::span<const Trial> trials) {
  return {
      .command_line = options.command_line,
      .sample_kind = sample_kind,
      .cohort_options = options.cohort,
      .repeat_count = options.repeat_count,
      .label_fractions = options.label_fractions,
      .settings = {{"Maximum number of epochs", absl::StrCat(options.max_epoch_count)},
                   {"Early stopping", absl::StrCat("After ", options.early_stopping_epoch_count,
                                                   " epochs without a lower validation loss")},
                   {"Learning rate", absl::StrCat(options.learning_rate)},
                   {"Weight decay (L2 penalty)", absl::StrCat(options.weight_decay)},
                   {"Random seed of training", absl::StrCat(options.seed)},
                   {"Random seed of the folds", absl::StrCat(options.cohort.fold_seed.value_or(0))},
                   {"Device", trials[0].device.is_cpu() ? "CPU" : "GPU"}}};
}

ModelDescription DescribeServedModel(const v1::ModelInfo& model, std::string usage) {
  return {.usage = std::move(usage),
          .name = model.name(),
          .architecture = model.architecture(),
          .digest = model.digest(),
          .provenance = model.provenance(),
          // Only a reference gives a site model a whitening.
          .uses_reference = model.architecture() == "site" && model.has_whitening()};
}

}  // namespace slideaug::trainer
