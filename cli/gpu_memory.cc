#include "cli/gpu_memory.h"

#include <string>

#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "core/runtime/device.h"
#include "core/runtime/process_settings.h"

namespace slideaug {

absl::Status ApplyGpuMemoryLimit(std::string_view device_names, int64_t gpu_memory_bytes) {
  if (gpu_memory_bytes <= 0) return absl::OkStatus();
  bool has_gpu = false;
  for (const std::string_view device_name : absl::StrSplit(device_names, ',')) {
    ABSL_ASSIGN_OR_RETURN(const c10::Device device, ResolveDevice(std::string(device_name)));
    LimitDeviceMemory(device, gpu_memory_bytes);
    has_gpu |= device.is_cuda();
  }
  if (has_gpu) return absl::OkStatus();
  return MakeInvalidArgumentError("--gpu-memory applies only to a GPU; --device ", device_names,
                                  " selects the CPU; remove the flag");
}

}  // namespace slideaug
