#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "client/trainer/cohort/cohort.h"

namespace slideaug::trainer {

// Each element is a list of indices into Cohort::samples.
using SampleGroups = std::vector<std::vector<int>>;

// Returns test partitions with which every fold can be trained and scored: each has two classes,
// and the samples outside it have every class even after one patient is held out for validation.
// Returns `test_partitions` if it meets these conditions, and otherwise moves whole `groups`
// between its elements. Returns nullopt if no solution is found. Both arguments partition all
// samples.
std::optional<SampleGroups> FindFeasibleTestPartitions(const Cohort& cohort,
                                                       const SampleGroups& groups,
                                                       const SampleGroups& test_partitions,
                                                       uint64_t random_key);

}  // namespace slideaug::trainer
