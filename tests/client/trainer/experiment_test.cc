#include "client/trainer/experiment/experiment.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "client/trainer/cohort/cohort.h"
#include "client/trainer/cohort/folds.h"
#include "client/trainer/experiment/augmentation_spec.h"
#include "client/trainer/experiment/batch_loader.h"
#include "client/trainer/experiment/classifier_training.h"
#include "client/trainer/tables/splits.h"
#include "core/base/files.h"
#include "core/base/status.h"
#include "core/io/weights/model_file.h"
#include "core/runtime/aten.h"
#include "core/runtime/tensors.h"
#include "tests/support/fixtures.h"

namespace slideaug::trainer {
namespace {

// Each patient has two slides, and every third patient has label 1.
Cohort CreateCohort(int patient_count) {
  Cohort cohort{.classes = {"a", "b"}};
  for (int i = 0; i < 2 * patient_count; ++i) {
    cohort.samples.push_back(
        {.id = absl::StrCat(i), .patient_index = i / 2, .label = i / 2 % 3 == 0 ? 1 : 0});
  }
  RequireOk(CompleteFolds({}, cohort));
  return cohort;
}

TEST(SubsamplePatientsTest, SubsetsAreStratifiedAndNested) {
  const Cohort cohort = CreateCohort(90);
  const Fold& full_fold = cohort.folds[0];
  const auto get_label = [&](int sample_index) { return cohort.samples[sample_index].label; };
  for (uint64_t random_key = 0; random_key < 20; ++random_key) {
    const Fold tenth_fold = SubsamplePatients(cohort, full_fold, 0.1, random_key);
    const Fold half_fold = SubsamplePatients(cohort, full_fold, 0.5, random_key);
    EXPECT_EQ(tenth_fold[kTest], full_fold[kTest]);
    EXPECT_EQ(tenth_fold[kTraining].size(), 12);
    EXPECT_EQ(std::ranges::count(tenth_fold[kTraining], 1, get_label), 4);
    EXPECT_TRUE(std::ranges::includes(half_fold[kTraining], tenth_fold[kTraining]));
    EXPECT_TRUE(std::ranges::includes(full_fold[kValidation], half_fold[kValidation]));
  }
}

TEST(AugmentationSpecTest, RejectsSettingsThatWouldHaveNoEffect) {
  for (const auto& [text, expected_error] :
       {std::pair{"noise:amount=0.5", "as in 'noise:0.5'"},
        {"augdiff:views=stain", "as in 'augdiff:stain:style'"},
        {"augdiff:per-row=no", "'per-row' takes no value; got 'no'"},
        {"augdiff:model=", "got 'model='"},
        {"augdiff:model", "got 'model'"},
        {"style:share=0.5:share=1", "'share' is given more than once"}}) {
    EXPECT_THAT(AugmentationSpec::FromString(text).status(),
                HasInvalidArgumentError(expected_error));
  }
}

TEST(BatchLoaderTest, YieldsEachSampleOncePerEpochAndResumesAtAnyStep) {
  const Trial trial{.partitions = CreateCohort(30).folds[0], .random_key = 7};
  const auto load_steps = [&](int64_t begin_step, int64_t end_step) {
    BatchLoader<int> loader(
        trial, /*batch_size=*/1,
        [](std::span<const int> sample_indices, int64_t, int64_t) { return sample_indices[0]; });
    std::vector<int> loaded_indices;
    for (int64_t step = begin_step; step < end_step; ++step)
      loaded_indices.push_back(RequireOk(loader.GetBatch(step)));
    return loaded_indices;
  };
  const int64_t steps_per_epoch = std::ssize(trial.partitions[kTraining]);
  const std::vector<int> two_epochs = load_steps(0, 2 * steps_per_epoch);
  EXPECT_THAT(load_steps(steps_per_epoch, 2 * steps_per_epoch),
              testing::UnorderedElementsAreArray(trial.partitions[kTraining]));
  EXPECT_NE(load_steps(0, steps_per_epoch), load_steps(steps_per_epoch, 2 * steps_per_epoch));
  EXPECT_EQ(load_steps(5, 2 * steps_per_epoch),
            std::vector(two_epochs.begin() + 5, two_epochs.end()));
}

constexpr int kStepsPerEpoch = 10;
constexpr int kEarlyStoppingEpochCount = 3;

// Trains a model with one weight that increases by 0.01 per step. Its validation loss is minimal
// at 0.5, after 50 steps.
absl::StatusOr<ModelFile> TrainScalarModel(const Path& output_directory,
                                           const std::function<void(int64_t)>& on_step) {
  const Cohort cohort = CreateCohort(30);
  const ExperimentOptions options = {.methods = {"none"},
                                     .max_epoch_count = 100,
                                     .early_stopping_epoch_count = kEarlyStoppingEpochCount,
                                     .learning_rate = 0.01};
  const Trial trial = {.partitions = cohort.folds[0], .output_prefix = output_directory / "run"};
  ClassifierSpec spec = {.initial_weights = {{"weight", at::zeros({1})}},
                         .steps_per_epoch = kStepsPerEpoch};
  spec.compute_training_loss = [&](const TensorMap& weights, int64_t step, uint64_t) {
    on_step(step);
    return -weights.at("weight").sum();
  };
  spec.compute_validation_loss = [](const TensorMap& weights) {
    return std::abs(weights.at("weight").item<double>() - 0.5);
  };
  return ConvertExceptionsToStatus(absl::StatusCode::kInternal,
                                   [&] { return TrainClassifier(options, trial, spec); });
}

TEST(TrainClassifierTest, StopsEarlyAndSavesBestWeights) {
  int64_t step_count = 0;
  const ModelFile model =
      RequireOk(TrainScalarModel(CreateTempDirectory(), [&](int64_t) { ++step_count; }));
  EXPECT_NEAR(model.tensors.at("weight").As<float>()[0], 0.5, 1e-4);
  EXPECT_EQ(step_count, 50 + kStepsPerEpoch * kEarlyStoppingEpochCount);
}

TEST(TrainClassifierTest, ResumedRunMatchesUninterruptedRun) {
  constexpr int64_t kFailingStep = 34;
  const Path output_directory = CreateTempDirectory();
  const auto inject_failure = [](int64_t step) {
    if (step == kFailingStep) throw std::runtime_error("server unavailable");
  };
  EXPECT_THAT(TrainScalarModel(output_directory, inject_failure).status(),
              HasError(absl::StatusCode::kInternal, "server unavailable"));
  std::vector<int64_t> resumed_steps;
  const ModelFile resumed_model = RequireOk(
      TrainScalarModel(output_directory, [&](int64_t step) { resumed_steps.push_back(step); }));
  EXPECT_EQ(resumed_steps.front(), kFailingStep);
  const ModelFile uninterrupted_model =
      RequireOk(TrainScalarModel(CreateTempDirectory(), [](int64_t) {}));
  EXPECT_EQ(resumed_model.tensors, uninterrupted_model.tensors);
}

}  // namespace
}  // namespace slideaug::trainer
