#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "client/trainer/cohort/cohort.h"
#include "client/trainer/cohort/fold_directory.h"
#include "client/trainer/stats/concordance_scorer.h"
#include "client/trainer/tables/splits.h"
#include "tests/support/fixtures.h"

namespace slideaug::trainer {
namespace {

constexpr int kPatientCount = 24;

// Patient i has the bag s<i>. Unless a test says otherwise, every fourth patient has an event.
class SurvivalCohortTest : public testing::Test {
 protected:
  SurvivalCohortTest() {
    std::filesystem::create_directory(options_.root);
    for (int i = 0; i < kPatientCount; ++i)
      RequireOk(WriteFile(options_.root / absl::StrCat("s", i, ".csv"), {"0.5,1.5\n"}));
  }

  absl::StatusOr<Cohort> LoadTable(std::string_view columns,
                                   const std::function<std::string(int)>& format_cells) const {
    std::string text = absl::StrCat("slide_id;", columns, "\n");
    for (int i = 0; i < kPatientCount; ++i)
      absl::StrAppend(&text, "s", i, ";", format_cells(i), "\n");
    RequireOk(WriteFile(options_.label_paths[0], {text}));
    return LoadCohort(options_, SampleKind::kBag);
  }

  // The time of patient i is i + 0.5.
  absl::StatusOr<Cohort> LoadStatuses(std::string_view columns, std::string_view event_cells,
                                      std::string_view censored_cells) const {
    return LoadTable(columns, [&](int i) {
      return absl::StrCat(i, ",5;", i % 4 == 0 ? event_cells : censored_cells);
    });
  }

  static void ExpectOutcomes(const absl::StatusOr<Cohort>& result) {
    const Cohort cohort = RequireOk(result);
    EXPECT_TRUE(cohort.is_survival);
    ASSERT_EQ(cohort.samples.size(), kPatientCount);
    for (const Sample& sample : cohort.samples) {
      const int i = std::stoi(sample.id.substr(1));
      EXPECT_EQ(sample.outcome, SurvivalOutcome(i + 0.5, i % 4 == 0)) << sample.id;
    }
  }

  Path directory_ = CreateTempDirectory();
  CohortOptions options_ = {
      .root = directory_ / "bags", .label_paths = {directory_ / "labels.csv"}, .fold_count = 3};
};

TEST_F(SurvivalCohortTest, ReadsEventAndCensorshipColumns) {
  ExpectOutcomes(LoadStatuses("time;event", "1", "0"));
  ExpectOutcomes(LoadStatuses("survival_months;censorship", "0.0", "1.0"));
  ExpectOutcomes(LoadStatuses("OS.time;censored", "False", "True"));
  ExpectOutcomes(LoadStatuses("time;event;censorship", "1;0", "0;1"));
  ExpectOutcomes(
      LoadStatuses("Overall Survival (Months);Overall Survival Status", "1:DECEASED", "0:LIVING"));
}

TEST_F(SurvivalCohortTest, RejectsAmbiguousColumnsUntilAFlagResolvesThem) {
  EXPECT_THAT(LoadStatuses("time;status", "0", "1").status(),
              HasInvalidArgumentError("'status' is ambiguous"));
  EXPECT_THAT(LoadStatuses("time;event;censorship", "1;1", "0;0").status(),
              HasInvalidArgumentError("contradict"));
  EXPECT_THAT(LoadStatuses("os_days;pfs_days;event", "7;1", "7;0").status(),
              HasInvalidArgumentError("set --time-column"));
  EXPECT_THAT(LoadStatuses("time;event", "2", "1").status(), HasInvalidArgumentError("got '2'"));
  ColumnOverrides& overrides = options_.tables.column_overrides;
  overrides = {.time = "os_days", .censorship = "status"};
  ExpectOutcomes(LoadStatuses("os_days;pfs_days;status", "7;0", "7;1"));
  overrides = {.event = "censorship"};
  EXPECT_THAT(LoadStatuses("time;censorship", "0", "1").status(),
              HasInvalidArgumentError("pass --censorship-column"));
}

TEST_F(SurvivalCohortTest, RejectsInvalidTimes) {
  for (const char* time : {"-1", "1,234", "12 months", "inf"}) {
    EXPECT_THAT(LoadTable("time;event", [&](int) { return absl::StrCat(time, ";1"); }).status(),
                HasInvalidArgumentError("labels.csv:2: column 'time'"));
  }
  EXPECT_THAT(LoadTable("time;event", [](int i) { return i == 5 ? "1.234;1" : "850;1"; }).status(),
              HasInvalidArgumentError("'1.234' in column 'time' is ambiguous"));
  EXPECT_THAT(LoadTable("time;event", [](int i) { return i == 5 ? "NA;1" : "3;1"; }).status(),
              HasInvalidArgumentError("have no survival time or no event status (s5)"));
  EXPECT_THAT(LoadTable("time;event;case_id", [](int i) { return absl::StrCat(i, ";1;p", i / 2); })
                  .status(),
              HasInvalidArgumentError("different survival outcomes"));
}

TEST_F(SurvivalCohortTest, LabelColumnTakesPrecedenceUnlessAFlagSelectsSurvival) {
  const Cohort cohort = RequireOk(LoadStatuses("time;event;label", "1;a", "0;b"));
  EXPECT_FALSE(cohort.is_survival);
  EXPECT_THAT(cohort.notes, testing::Contains(testing::Field(&CohortNote::statement,
                                                             testing::HasSubstr("--time-column"))));
  options_.tables.column_overrides.time = "time";
  ExpectOutcomes(LoadStatuses("time;event;label", "1;a", "0;b"));
}

TEST_F(SurvivalCohortTest, StratifiesFoldsByEvent) {
  const Cohort cohort = RequireOk(LoadStatuses("time;event", "1", "0"));
  for (const Fold& fold : cohort.folds) {
    EXPECT_EQ(fold[kTest].size(), 8);
    EXPECT_EQ(std::ranges::count_if(fold[kTest],
                                    [&](int i) { return cohort.samples[i].outcome.has_event; }),
              2);
  }
  EXPECT_EQ(RequireOk(LoadStatuses("time;event", "1", "1")).folds.size(), 3);
  EXPECT_THAT(LoadStatuses("time;event", "0", "0").status(),
              HasInvalidArgumentError("requires events"));
}

TEST_F(SurvivalCohortTest, SiteTableListsOnlyTrainingBagsAndNoOutcome) {
  const Cohort cohort = RequireOk(LoadStatuses("time;event;site", "1;north", "0;south"));
  RequireOk(WriteFolds(cohort, directory_ / "folds", /*overwrite=*/false));
  std::string expected = "slide_id,case_id,site,cohort\n";
  for (const int sample_index : cohort.folds[1][kTraining]) {
    const Sample& sample = cohort.samples[sample_index];
    absl::StrAppend(&expected, sample.id, ",", sample.id,
                    sample.outcome.has_event ? ",north,\n" : ",south,\n");
  }
  EXPECT_EQ(RequireOk(ReadFile(directory_ / "folds/labels/fold-1.csv")), expected);
}

// Times and risks have few distinct values, so many are tied.
Predictions GenerateRandomPredictions(std::mt19937_64& generator) {
  Predictions predictions;
  for (int i = 0; i < kPatientCount; ++i) {
    predictions.patient_indices.push_back(i);
    predictions.outcomes.push_back({static_cast<double>(generator() % 6), generator() % 2 == 0});
    predictions.risks.push_back(static_cast<double>(generator() % 7));
  }
  return predictions;
}

TEST(ConcordanceScorerTest, WeightsEqualRepeatedPatients) {
  std::mt19937_64 generator(0);
  for (int iteration = 0; iteration < 30; ++iteration) {
    const Predictions predictions = GenerateRandomPredictions(generator);
    std::vector<double> weights;
    Predictions resample;
    for (int i = 0; i < kPatientCount; ++i) {
      const size_t count = generator() % 3;
      weights.push_back(static_cast<double>(count));
      resample.patient_indices.insert(resample.patient_indices.end(), count, i);
      resample.outcomes.insert(resample.outcomes.end(), count, predictions.outcomes[i]);
      resample.risks.insert(resample.risks.end(), count, predictions.risks[i]);
    }
    EXPECT_NEAR(ConcordanceScorer(predictions).ComputeScore(weights),
                ConcordanceScorer(resample).ComputeScore({}), 1e-12);
  }
}

TEST(ConcordanceScorerTest, InfluenceIsDerivativeByPatientWeight) {
  constexpr double kStep = 1e-6;
  std::mt19937_64 generator(1);
  const ConcordanceScorer scorer(GenerateRandomPredictions(generator));
  std::vector<double> influences(kPatientCount);
  scorer.AccumulateInfluence(2, influences);
  for (int i = 0; i < kPatientCount; ++i) {
    std::vector<double> weights(kPatientCount, 1);
    weights[i] += kStep;
    EXPECT_NEAR(influences[i], 2 * (scorer.ComputeScore(weights) - scorer.ComputeScore({})) / kStep,
                1e-6);
  }
}

}  // namespace
}  // namespace slideaug::trainer
