#include "client/trainer/cohort/fold_search.h"

#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <ranges>
#include <utility>

namespace slideaug::trainer {

namespace {

constexpr int64_t kMinIterationCount = 100'000;
// Iteration limits, as multiples of the number of possible moves.
constexpr int64_t kSearchSweepCount = 20;
constexpr int64_t kStagnationSweepCount = 4;

// Maps a label to its number of samples.
using ClassCounts = std::map<int, int>;

// An assignment of groups to test partitions, with the class counts that follow from it.
class FoldAssignment {
 public:
  FoldAssignment(const Cohort& cohort, const SampleGroups& groups,
                 const SampleGroups& test_partitions)
      : class_sizes_(cohort.classes.size()), test_counts_(test_partitions.size(), class_sizes_) {
    std::vector<int> fold_by_sample(cohort.samples.size());
    for (const auto& [fold_index, sample_indices] : std::views::enumerate(test_partitions)) {
      for (const int sample_index : sample_indices) fold_by_sample[sample_index] = fold_index;
    }
    for (const auto& [group_index, sample_indices] : std::views::enumerate(groups)) {
      Group& group = groups_.emplace_back(fold_by_sample[sample_indices[0]]);
      for (const int sample_index : sample_indices) {
        const Sample& sample = cohort.samples[sample_index];
        ++class_sizes_[sample.label];
        ++test_counts_[group.fold_index][sample.label];
        ++group.class_counts[sample.label];
        ++patients_[sample.patient_index].class_counts[sample.label];
        patients_[sample.patient_index].group_index = group_index;
      }
    }
  }

  int GetFoldIndex(size_t group_index) const { return groups_[group_index].fold_index; }

  // A necessary condition that is cheap to test, and detects most cohorts without a solution.
  bool MayBeFeasible() const {
    std::vector<int> group_counts(class_sizes_.size());
    std::vector<int> pure_group_counts(class_sizes_.size());
    for (const Group& group : groups_) {
      for (const int label : group.class_counts | std::views::keys) {
        ++group_counts[label];
        pure_group_counts[label] += group.class_counts.size() == 1;
      }
    }
    // A test partition needs a group with several classes, or a pair of groups of different
    // classes.
    const int pure_count = std::ranges::fold_left(pure_group_counts, 0, std::plus());
    const int pair_count =
        std::min(pure_count / 2, pure_count - std::ranges::max(pure_group_counts));
    return std::ranges::min(group_counts) >= 2 &&
           std::ssize(groups_) - pure_count + pair_count >= std::ssize(test_counts_);
  }

  int CountViolations() const {
    int violation_count = 0;
    for (int fold_index = 0; fold_index < std::ssize(test_counts_); ++fold_index) {
      int test_class_count = 0;
      for (const auto [count, class_size] :
           std::views::zip(test_counts_[fold_index], class_sizes_)) {
        test_class_count += count > 0;
        violation_count += count == class_size;
      }
      violation_count += std::max(0, 2 - test_class_count) + !CanHoldOutPatient(fold_index);
    }
    return violation_count;
  }

  // Is minimal if every test partition has the same fraction of each class.
  double ComputeImbalance() const {
    double imbalance = 0;
    for (const std::vector<int>& counts : test_counts_) {
      for (const auto [count, class_size] : std::views::zip(counts, class_sizes_)) {
        const double fraction = static_cast<double>(count) / class_size;
        imbalance += fraction * fraction;
      }
    }
    return imbalance;
  }

  // Moves a random group to a random fold, or swaps two random groups, and reverts the change
  // unless `should_keep` returns true.
  void TryRandomChange(std::mt19937_64& generator, const auto& should_keep) {
    Group& first = groups_[generator() % groups_.size()];
    Group& second = groups_[generator() % groups_.size()];
    const int first_fold_index = first.fold_index;
    const int second_fold_index = second.fold_index;
    if (generator() % 2 == 0) {
      MoveGroup(first, static_cast<int>(generator() % test_counts_.size()));
    } else {
      MoveGroup(first, second_fold_index);
      MoveGroup(second, first_fold_index);
    }
    if (should_keep()) return;
    MoveGroup(first, first_fold_index);
    MoveGroup(second, second_fold_index);
  }

 private:
  struct Group {
    int fold_index = 0;
    ClassCounts class_counts;
  };
  struct Patient {
    int group_index = 0;
    ClassCounts class_counts;
  };

  void MoveGroup(Group& group, int fold_index) {
    for (const auto [label, count] : group.class_counts) {
      test_counts_[group.fold_index][label] -= count;
      test_counts_[fold_index][label] += count;
    }
    group.fold_index = fold_index;
  }

  // Returns whether some training patient of the fold is not the only one of any class.
  bool CanHoldOutPatient(int fold_index) const {
    return std::ranges::any_of(patients_ | std::views::values, [&](const Patient& patient) {
      return GetFoldIndex(patient.group_index) != fold_index &&
             std::ranges::all_of(patient.class_counts, [&](const auto& entry) {
               const auto [label, count] = entry;
               return count < class_sizes_[label] - test_counts_[fold_index][label];
             });
    });
  }

  std::vector<int> class_sizes_;
  std::vector<std::vector<int>> test_counts_;  // Indexed by fold, then by label.
  std::map<int, Patient> patients_;
  std::vector<Group> groups_;
};

}  // namespace

std::optional<SampleGroups> FindFeasibleTestPartitions(const Cohort& cohort,
                                                       const SampleGroups& groups,
                                                       const SampleGroups& test_partitions,
                                                       uint64_t random_key) {
  FoldAssignment assignment(cohort, groups, test_partitions);
  int violation_count = assignment.CountViolations();
  if (violation_count == 0) return test_partitions;
  if (!assignment.MayBeFeasible()) return std::nullopt;

  // With groups of several classes the problem contains hypergraph colouring, so it is solved by
  // local search. A change that adds violations is accepted only to leave a local minimum.
  std::mt19937_64 generator(random_key);
  const int64_t move_count = std::ssize(groups) * std::ssize(test_partitions);
  const int64_t iteration_count = std::max(kMinIterationCount, kSearchSweepCount * move_count);
  int64_t stagnant_count = 0;
  for (int64_t i = 0; i < iteration_count && violation_count > 0; ++i) {
    assignment.TryRandomChange(generator, [&] {
      const int new_count = assignment.CountViolations();
      if (++stagnant_count < kStagnationSweepCount * move_count && new_count > violation_count)
        return false;
      if (std::exchange(violation_count, new_count) != new_count) stagnant_count = 0;
      return true;
    });
  }
  if (violation_count > 0) return std::nullopt;

  // Restores the stratification that the search has disturbed.
  double imbalance = assignment.ComputeImbalance();
  for (int64_t i = 0; i < kSearchSweepCount * move_count; ++i) {
    assignment.TryRandomChange(generator, [&] {
      const double new_imbalance = assignment.ComputeImbalance();
      if (new_imbalance > imbalance || assignment.CountViolations() > 0) return false;
      imbalance = new_imbalance;
      return true;
    });
  }
  SampleGroups result(test_partitions.size());
  for (const auto& [group_index, sample_indices] : std::views::enumerate(groups))
    result[assignment.GetFoldIndex(group_index)].append_range(sample_indices);
  return result;
}

}  // namespace slideaug::trainer
