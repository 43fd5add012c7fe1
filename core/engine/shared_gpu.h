#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/runtime/shared_gpu_memory.h"

namespace slideaug {

class Engine;

// What a transport needs to share one GPU's memory with other processes. The functions are those
// of core/runtime/shared_gpu_memory.h; tests substitute host memory.
struct SharedGpu {
  std::string uuid;
  std::function<absl::StatusOr<ExportedGpuMemory>(int64_t byte_count)> allocate_memory;
  std::function<absl::StatusOr<Buffer>(const Buffer&)> pin_host_buffer;
};

// Returns an element for each of the engine's GPUs.
absl::StatusOr<std::vector<SharedGpu>> ListSharedGpus(const Engine& engine);

}  // namespace slideaug
