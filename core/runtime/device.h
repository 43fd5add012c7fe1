#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

// The devices and cores of this host. No function changes a process-wide setting.

namespace slideaug {

// Parses "auto", "cpu", "cuda" or "cuda:N". Fails if the named GPU is not visible.
absl::StatusOr<c10::Device> ResolveDevice(const std::string& name);

// Bytes that this process holds: reserved for tensors on a GPU, or resident on the CPU.
int64_t GetDeviceMemoryBytes(c10::Device device);

// Returns the GPU memory that no tensor uses to the driver. It waits for the device, and affects
// the whole process. No effect on the CPU.
void ReleaseCachedDeviceMemory(c10::Device device);

// Returns `requested_count`, or if that is 0, all cores that the container's CPU quota allows.
int ResolveThreadCount(int requested_count);

// Sets how many threads the LibTorch and oneDNN calls of the calling thread use; 0 means all cores.
// Other threads keep their own counts.
void SetCurrentThreadParallelism(int requested_count);

// Like SetCurrentThreadParallelism, but restores the previous settings on destruction.
class ScopedParallelism {
 public:
  explicit ScopedParallelism(int requested_count);
  ~ScopedParallelism();
  ScopedParallelism(const ScopedParallelism&) = delete;
  ScopedParallelism& operator=(const ScopedParallelism&) = delete;

  // The settings of OpenMP and MKL for one thread.
  struct Settings {
    int thread_count;
    int is_dynamic;
    int max_active_level_count;
    int mkl_thread_count;
  };

 private:
  Settings previous_settings_;
};

}  // namespace slideaug
