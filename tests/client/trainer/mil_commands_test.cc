#include <ATen/Context.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <iostream>
#include <random>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "client/trainer/cohort/cohort.h"
#include "client/trainer/mil/bag_store.h"
#include "client/trainer/mil/commands.h"
#include "core/base/array.h"
#include "core/base/files.h"
#include "core/base/output_writer.h"
#include "core/io/bags/bag.h"
#include "core/io/weights/model_file.h"
#include "core/runtime/aten.h"
#include "core/runtime/tensors.h"
#include "tests/support/fixtures.h"

namespace slideaug::trainer {
namespace {

namespace fs = std::filesystem;

constexpr int kBagCount = 12;
constexpr int64_t kRowCount = 50;
constexpr int64_t kDirectionCount = 16;
constexpr int64_t kWidth = 128;

auto HasExistsError(const std::string& message_substring) {
  return HasError(absl::StatusCode::kAlreadyExists, message_substring);
}

// A cohort whose features have a common mean and few directions of variation, as those of one
// encoder do.
class MilCommandsTest : public testing::Test {
 protected:
  MilCommandsTest() {
    at::manual_seed(0);
    feature_mean_ = 2 * at::randn({kWidth});
    directions_ = at::randn({kDirectionCount, kWidth});
    for (int i = 0; i < kBagCount; ++i) WriteRows(GetBagPath(i), CreateRows());
    WriteLabels("a", "b");
    ExperimentOptions& options = args_.experiment;
    options.cohort = {
        .root = directory_ / "bags", .label_paths = {directory_ / "labels.csv"}, .fold_count = 2};
    options.output_directory = directory_ / "run";
    options.max_epoch_count = 1;
    options.device = "cpu";
    options.thread_count = 1;
  }
  ~MilCommandsTest() override { std::cout.rdbuf(original_output_); }

  at::Tensor CreateRows() const {
    return feature_mean_ + at::randn({kRowCount, kDirectionCount}).mm(directions_) +
           at::randn({kRowCount, kWidth});
  }
  Path GetBagPath(int index) const { return directory_ / absl::StrCat("bags/s", index, ".npy"); }

  static void WriteRows(const Path& path, const at::Tensor& rows) {
    RequireOk(WriteBag({.features = StoredArray::FromArray(ToArrays({{"rows", rows}}).at("rows"))},
                       path));
  }

  at::Tensor ReadRows(int index) const {
    return RequireOk(LoadedBag::ReadFromFile(GetBagPath(index), /*load_views=*/false)).features;
  }

  void WriteLabels(const std::string& even_label, const std::string& odd_label) const {
    std::string text = "slide_id,label\n";
    for (int i = 0; i < kBagCount; ++i)
      absl::StrAppend(&text, "s", i, ",", i % 2 ? odd_label : even_label, "\n");
    RequireOk(WriteFile(directory_ / "labels.csv", {text}));
  }

  void ChangeOneValueOfEachBag() const {
    for (int i = 0; i < kBagCount; ++i) {
      const at::Tensor rows = ReadRows(i);
      rows[1][kWidth - 1] += 0.5;
      WriteRows(GetBagPath(i), rows);
    }
  }

  Path GetModelPath(int fold_index = 0) const {
    return args_.experiment.output_directory /
           absl::StrCat("runs/none/labels-1_fold-", fold_index, "_repeat-0.safetensors");
  }

  PredictArgs GetPredictArgs(const Path& bags_path, const std::string& output_name) const {
    return {.bags_path = bags_path,
            .model_path = GetModelPath(),
            .output_directory = directory_ / output_name,
            .device = "cpu",
            .thread_count = 1};
  }

  Path directory_ = CreateTempDirectory();
  at::Tensor feature_mean_;
  at::Tensor directions_;
  MilArgs args_;
  std::ostringstream output_;
  std::streambuf* original_output_ = std::cout.rdbuf(output_.rdbuf());
};

TEST_F(MilCommandsTest, ChangedDataOrClassNamesRequireOverwrite) {
  RequireOk(RunMilCommand(args_));
  const std::string original_model = RequireOk(ReadFile(GetModelPath()));
  WriteLabels("b", "c");
  EXPECT_THAT(RunMilCommand(args_), HasExistsError("different data or settings"));
  WriteLabels("a", "b");
  RequireOk(RunMilCommand(args_));
  ChangeOneValueOfEachBag();
  EXPECT_THAT(RunMilCommand(args_), HasExistsError("different data or settings"));
  EXPECT_EQ(RequireOk(ReadFile(GetModelPath())), original_model);

  args_.experiment.overwrite = true;
  RequireOk(RunMilCommand(args_));
  const ModelFile retrained_model = RequireOk(ReadModelFile(GetModelPath()));
  args_.experiment.output_directory = directory_ / "fresh";
  RequireOk(RunMilCommand(args_));
  EXPECT_EQ(retrained_model.tensors, RequireOk(ReadModelFile(GetModelPath())).tensors);
}

TEST_F(MilCommandsTest, ModelWithoutDigestIsComparedByItsStatistics) {
  RequireOk(RunMilCommand(args_));
  for (int fold_index = 0; fold_index < 2; ++fold_index) {
    ModelFile model = RequireOk(ReadModelFile(GetModelPath(fold_index)));
    ASSERT_EQ(model.metadata.erase("input_identity"), 1);
    RequireOk(WriteModelFile(model, GetModelPath(fold_index)));
  }
  RequireOk(RunMilCommand(args_));
  ChangeOneValueOfEachBag();
  EXPECT_THAT(RunMilCommand(args_), HasExistsError("different data or settings"));
}

TEST_F(MilCommandsTest, ReportIsReplacedOnlyBySameCommand) {
  RequireOk(RunMilCommand(args_));
  // A copy has no extended attributes.
  fs::copy(directory_ / "run", directory_ / "copy", fs::copy_options::recursive);
  args_.experiment.output_directory = directory_ / "copy";
  RequireOk(RunMilCommand(args_));
  args_.experiment.methods = {"noise"};
  EXPECT_THAT(RunMilCommand(args_), HasExistsError("report.html"));
  EXPECT_FALSE(fs::exists(directory_ / "copy/runs/noise"));
}

TEST_F(MilCommandsTest, LockedDirectoryIsRejected) {
  const OutputWriter writer = RequireOk(OutputWriter::LockDirectory(directory_ / "run", {}));
  EXPECT_FALSE(RunMilCommand(args_).ok());
  EXPECT_FALSE(fs::exists(GetModelPath()));
}

TEST_F(MilCommandsTest, PredictAddsRowsButReplacesNoOtherPredictions) {
  RequireOk(RunMilCommand(args_));
  const std::string run_predictions = RequireOk(ReadFile(directory_ / "run/predictions.csv"));
  EXPECT_THAT(RunPredictCommand(GetPredictArgs(directory_ / "bags", "run")),
              HasExistsError("predictions.csv"));
  EXPECT_EQ(RequireOk(ReadFile(directory_ / "run/predictions.csv")), run_predictions);
  EXPECT_FALSE(fs::exists(directory_ / "run/attention"));

  RequireOk(RunPredictCommand(GetPredictArgs(GetBagPath(0), "new")));
  PredictArgs args = GetPredictArgs(directory_ / "bags", "new");
  RequireOk(RunPredictCommand(args));
  const std::string predictions = RequireOk(ReadFile(directory_ / "new/predictions.csv"));
  EXPECT_EQ(std::ranges::count(predictions, '\n'), 1 + kBagCount);
  EXPECT_THAT(RunPredictCommand(GetPredictArgs(GetBagPath(0), "new")),
              HasExistsError("--overwrite"));
  args.model_path = GetModelPath(1);
  EXPECT_THAT(RunPredictCommand(args), HasExistsError("--overwrite"));
  args.overwrite = true;
  RequireOk(RunPredictCommand(args));
  EXPECT_NE(RequireOk(ReadFile(directory_ / "new/predictions.csv")), predictions);
}

TEST_F(MilCommandsTest, CopyInLowerPrecisionIsRejected) {
  WriteRows(GetBagPath(1), ReadRows(3).to(at::kHalf));
  args_.experiment.cohort.fold_count = 6;
  EXPECT_THAT(RunMilCommand(args_), HasInvalidArgumentError("is a copy of"));
}

TEST_F(MilCommandsTest, BagsFromAnotherDistributionAreRejected) {
  RequireOk(RunMilCommand(args_));
  const at::Tensor rows = CreateRows();
  const at::Tensor extreme_rows = rows.clone();
  extreme_rows[17].fill_(3e37);
  for (const auto& [invalid_rows, expected_error] :
       {std::pair{extreme_rows, "s5.npy: the norm of row 17"},
        {rows / rows.square().sum(1, true).sqrt(), "s5.npy: the rows' median norm"},
        {at::randn(rows.sizes()) * rows.std(), "s5.npy: the rows vary in other directions"}}) {
    WriteRows(GetBagPath(5), invalid_rows);
    EXPECT_THAT(RunMilCommand(args_), HasInvalidArgumentError(expected_error));
    EXPECT_THAT(RunPredictCommand(GetPredictArgs(GetBagPath(5), "new")),
                HasInvalidArgumentError(expected_error));
  }
  PredictArgs predict_args = GetPredictArgs(GetBagPath(5), "new");
  predict_args.skip_distribution_check = args_.skip_distribution_check = true;
  RequireOk(RunPredictCommand(predict_args));
  args_.experiment.overwrite = true;
  RequireOk(RunMilCommand(args_));
}

TEST_F(MilCommandsTest, ShiftedSparseHeavyTailedAndPaddedBagsAreAccepted) {
  args_.experiment.overwrite = true;
  for (const auto& create_rows : std::vector<std::function<at::Tensor()>>{
           [&] { return (CreateRows() + at::randn({kWidth})) * (0.8 + 0.5 * at::rand({})); },
           [] { return (at::randn({kRowCount, kWidth}) - 2).relu(); },
           [&] { return at::randn({}) * directions_[0] + 5 + at::randn({9, kWidth}); },
           [] { return (2.5 * at::randn({kRowCount, kWidth})).exp().clamp_max(1e5); },
           [&] { return at::cat({CreateRows(), at::zeros({4 * kRowCount, kWidth})}); }}) {
    for (int i = 0; i < kBagCount; ++i) WriteRows(GetBagPath(i), create_rows());
    RequireOk(RunMilCommand(args_));
    PredictArgs predict_args = GetPredictArgs(directory_ / "bags", "new");
    predict_args.overwrite = true;
    RequireOk(RunPredictCommand(predict_args));
  }
}

TEST_F(MilCommandsTest, BagOfAnotherHospitalIsAccepted) {
  RequireOk(RunMilCommand(args_));
  WriteRows(directory_ / "other.npy", CreateRows() - feature_mean_ + feature_mean_.roll(1));
  RequireOk(RunPredictCommand(GetPredictArgs(directory_ / "other.npy", "new")));
}

TEST_F(MilCommandsTest, StoreDetectsChangedBagAndSeparatesRandomKeys) {
  const at::Tensor rows = CreateRows();
  rows[0] = ReadRows(0)[0];
  WriteRows(GetBagPath(1), rows);
  Cohort cohort = RequireOk(LoadCohort(args_.experiment.cohort, SampleKind::kBag));
  const BagStore store = RequireOk(BagStore::Create(cohort, {.thread_count = 1}));
  // An empty key selects the key of all rows.
  EXPECT_EQ(store.summary(0).random_key, "");
  EXPECT_EQ(store.summary(1).random_key, "");
  EXPECT_NE(store.summary(2).random_key, store.summary(3).random_key);
  RequireOk(store.LoadBag(0));
  WriteRows(GetBagPath(0), CreateRows());
  EXPECT_THAT(store.LoadBag(0).status(), HasError(absl::StatusCode::kAborted, "s0.npy"));
}

TEST_F(MilCommandsTest, UnusedServerOrModelIsRejected) {
  args_.experiment.server_address = "unix:" + (directory_ / "unused.sock").string();
  args_.experiment.methods = {"none", "noise"};
  EXPECT_THAT(RunMilCommand(args_), HasInvalidArgumentError("--server has no effect"));
  args_.experiment.model_name = "first";
  args_.experiment.methods = {"augdiff:model=second"};
  EXPECT_THAT(RunMilCommand(args_), HasInvalidArgumentError("--model applies only"));
}

}  // namespace
}  // namespace slideaug::trainer
