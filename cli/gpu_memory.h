#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"

namespace slideaug {

// Applies --gpu-memory to every GPU in the comma-separated `device_names`. The limit is
// process-wide; set it before the engine loads models. No effect if `gpu_memory_bytes` is 0.
// Otherwise fails if no device is a GPU.
absl::Status ApplyGpuMemoryLimit(std::string_view device_names, int64_t gpu_memory_bytes);

}  // namespace slideaug
