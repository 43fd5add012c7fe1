#include "core/engine/shared_gpu.h"

#include "core/base/status.h"
#include "core/engine/engine.h"
#include "core/runtime/device.h"

namespace slideaug {

absl::StatusOr<std::vector<SharedGpu>> ListSharedGpus(const Engine& engine) {
  std::vector<SharedGpu> gpus;
  for (const std::unique_ptr<DeviceContext>& context : engine.devices()) {
    ABSL_ASSIGN_OR_RETURN(const c10::Device device, ResolveDevice(context->GetDeviceName()));
    if (!device.is_cuda()) continue;
    ABSL_ASSIGN_OR_RETURN(std::string uuid, GetGpuUuid(device.index()));
    gpus.push_back({.uuid = std::move(uuid),
                    .allocate_memory = std::bind_front(AllocateExportedGpuMemory, device.index()),
                    .pin_host_buffer = std::bind_front(PinHostBuffer, device.index())});
  }
  return gpus;
}

}  // namespace slideaug
