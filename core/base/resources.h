#pragma once

#include <cstdint>
#include <optional>

namespace slideaug {

// Returns the cgroup CPU quota in cores, rounded up, or nullopt if there is no quota.
std::optional<int> GetCpuQuota();

// Returns the resident set size of this process.
int64_t GetResidentBytes();

}  // namespace slideaug
