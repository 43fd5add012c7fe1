#include "core/base/resources.h"

#include <unistd.h>

#include <cmath>
#include <fstream>

namespace slideaug {

std::optional<int> GetCpuQuota() {
  double quota = 0;
  double period = 0;
  // Tries cgroup v2, then v1. Without a limit, the quota is "max" in v2 and -1 in v1.
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::ceil(quota / period));
}

int64_t GetResidentBytes() {
  int64_t mapped_page_count = 0;
  int64_t resident_page_count = 0;
  std::ifstream("/proc/self/statm") >> mapped_page_count >> resident_page_count;
  return resident_page_count * sysconf(_SC_PAGESIZE);
}

}  // namespace slideaug
