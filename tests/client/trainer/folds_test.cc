#include "client/trainer/cohort/folds.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <bit>
#include <random>
#include <ranges>
#include <set>
#include <vector>

#include "client/trainer/cohort/cohort.h"
#include "client/trainer/tables/splits.h"
#include "tests/support/fixtures.h"

namespace slideaug::trainer {
namespace {

// Bit k of a patient's mask gives the patient a slide of class k.
Cohort CreateCohort(const std::vector<unsigned>& class_masks, int class_count) {
  Cohort cohort;
  for (int label = 0; label < class_count; ++label) cohort.classes.emplace_back(1, 'a' + label);
  for (const unsigned mask : class_masks) {
    for (int label = 0; label < class_count; ++label) {
      if ((mask >> label & 1) == 0) continue;
      cohort.samples.push_back(
          {.patient_index = static_cast<int>(cohort.patients.size()), .label = label});
    }
    cohort.patients.emplace_back();
  }
  return cohort;
}

// Tries every assignment of patients to test partitions.
bool HasSolution(const std::vector<unsigned>& class_masks, int class_count, int fold_count) {
  const size_t patient_count = class_masks.size();
  std::vector<int> fold_indices(patient_count);
  const auto is_valid_fold = [&](int fold_index) {
    for (size_t validation_index = 0; validation_index < patient_count; ++validation_index) {
      std::array<unsigned, 2> masks = {};  // Of the training and test patients.
      for (size_t i = 0; i < patient_count; ++i) {
        if (i != validation_index) masks[fold_indices[i] == fold_index] |= class_masks[i];
      }
      if (fold_indices[validation_index] != fold_index && std::popcount(masks[0]) == class_count &&
          std::popcount(masks[1]) >= 2)
        return true;
    }
    return false;
  };
  while (!std::ranges::all_of(std::views::iota(0, fold_count), is_valid_fold)) {
    size_t index = 1;  // By symmetry, the first patient stays in fold 0.
    while (index < patient_count && ++fold_indices[index] == fold_count) fold_indices[index++] = 0;
    if (index == patient_count) return false;
  }
  return true;
}

void ExpectValidFolds(const Cohort& cohort) {
  std::vector<int> test_counts(cohort.samples.size());
  for (const Fold& fold : cohort.folds) {
    std::array<std::set<int>, 3> labels;
    std::array<std::set<int>, 3> patients;
    for (const Partition partition : kPartitions) {
      for (const int sample_index : fold[partition]) {
        labels[partition].insert(cohort.samples[sample_index].label);
        patients[partition].insert(cohort.samples[sample_index].patient_index);
        test_counts[sample_index] += partition == kTest;
      }
    }
    EXPECT_EQ(labels[kTraining].size(), cohort.classes.size());
    EXPECT_GE(labels[kValidation].size(), 1);
    EXPECT_GE(labels[kTest].size(), 2);
    EXPECT_EQ(patients[0].size() + patients[1].size() + patients[2].size(), cohort.patients.size());
  }
  EXPECT_THAT(test_counts, testing::Each(1));
}

TEST(CompleteFoldsTest, SucceedsExactlyIfExhaustiveSearchFindsFolds) {
  std::mt19937_64 generator(0);
  int feasible_count = 0;
  constexpr int kCaseCount = 200;
  for (uint64_t seed = 0; seed < kCaseCount; ++seed) {
    const int class_count = 2 + static_cast<int>(generator() % 2);
    const int fold_count = 2 + static_cast<int>(generator() % 2);
    std::vector<unsigned> class_masks(5 + generator() % 3);
    for (unsigned& mask : class_masks) {
      mask = 1U << generator() % class_count;
      if (generator() % 3 == 0) mask |= 1U << generator() % class_count;
    }
    Cohort cohort = CreateCohort(class_masks, class_count);
    const absl::Status status =
        CompleteFolds({.fold_count = fold_count, .fold_seed = seed}, cohort);
    ASSERT_EQ(status.ok(), HasSolution(class_masks, class_count, fold_count))
        << status << testing::PrintToString(class_masks);
    if (!status.ok()) continue;
    ++feasible_count;
    ExpectValidFolds(cohort);
  }
  EXPECT_GT(feasible_count, kCaseCount / 4);
  EXPECT_LT(feasible_count, kCaseCount * 3 / 4);
}

TEST(CompleteFoldsTest, SpreadsRareClassesAndStaysStratified) {
  std::vector<unsigned> class_masks(41, 1);
  class_masks.insert(class_masks.end(), {2, 2, 2, 4, 4});
  for (uint64_t seed = 0; seed < 30; ++seed) {
    Cohort cohort = CreateCohort(class_masks, 3);
    RequireOk(CompleteFolds({.fold_seed = seed}, cohort));
    ExpectValidFolds(cohort);
    for (const Fold& fold : cohort.folds) EXPECT_THAT(fold[kTest].size(), testing::AnyOf(9, 10));
  }
}

TEST(CompleteFoldsTest, ErrorNamesLargestFeasibleFoldCount) {
  Cohort cohort = CreateCohort({1, 1, 1, 1, 1, 1, 1, 2, 2, 2}, 2);
  EXPECT_THAT(CompleteFolds({}, cohort), HasInvalidArgumentError("a: 7, b: 3; set --folds to 3"));
  RequireOk(CompleteFolds({.fold_count = 3}, cohort));
  EXPECT_THAT(CompleteFolds({.fold_seed = 1}, cohort),
              HasInvalidArgumentError("--fold-seed has no effect"));
}

}  // namespace
}  // namespace slideaug::trainer
