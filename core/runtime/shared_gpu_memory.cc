#include "core/runtime/shared_gpu_memory.h"

#include "core/base/status.h"

#ifdef SLIDEAUG_CUDA
#include <cuda_runtime_api.h>
#endif

namespace slideaug {

#ifdef SLIDEAUG_CUDA

namespace {

absl::Status ConvertCudaError(const char* function_name, cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  // LibTorch would report the error after this thread's next kernel launch.
  static_cast<void>(cudaGetLastError());
  return absl::InternalError(absl::StrCat(function_name, ": ", cudaGetErrorString(error)));
}

absl::Status SelectDevice(int device_index) {
  return ConvertCudaError("cudaSetDevice", cudaSetDevice(device_index));
}

}  // namespace

absl::StatusOr<std::string> GetGpuUuid(int device_index) {
  cudaDeviceProp properties{};
  ABSL_RETURN_IF_ERROR(ConvertCudaError("cudaGetDeviceProperties",
                                        cudaGetDeviceProperties(&properties, device_index)));
  return std::string(properties.uuid.bytes, sizeof(properties.uuid.bytes));
}

// LibTorch's allocator is not used, because an IPC handle exposes the whole underlying allocation.
absl::StatusOr<ExportedGpuMemory> AllocateExportedGpuMemory(int device_index, int64_t byte_count) {
  ABSL_RETURN_IF_ERROR(SelectDevice(device_index));
  void* address = nullptr;
  ABSL_RETURN_IF_ERROR(ConvertCudaError("cudaMalloc", cudaMalloc(&address, byte_count)));
  const std::shared_ptr<void> owner(address, [device_index](void* start) {
    SelectDevice(device_index).IgnoreError();
    ConvertCudaError("cudaFree", cudaFree(start)).IgnoreError();
  });
  // The memory may have held another client's data.
  ABSL_RETURN_IF_ERROR(ConvertCudaError(
      "cudaMemsetAsync", cudaMemsetAsync(address, 0, byte_count, cudaStreamPerThread)));
  ABSL_RETURN_IF_ERROR(
      ConvertCudaError("cudaStreamSynchronize", cudaStreamSynchronize(cudaStreamPerThread)));
  cudaIpcMemHandle_t handle{};
  ABSL_RETURN_IF_ERROR(
      ConvertCudaError("cudaIpcGetMemHandle", cudaIpcGetMemHandle(&handle, address)));
  return ExportedGpuMemory{
      .buffer = Buffer({static_cast<std::byte*>(address), static_cast<size_t>(byte_count)},
                       MemoryKind::kDevice, owner, device_index),
      .ipc_handle = std::string(handle.reserved, sizeof(handle.reserved))};
}

absl::StatusOr<Buffer> PinHostBuffer(int device_index, const Buffer& buffer) {
  ABSL_RETURN_IF_ERROR(SelectDevice(device_index));
  const std::span<std::byte> bytes = buffer.GetBytes();
  ABSL_RETURN_IF_ERROR(ConvertCudaError(
      "cudaHostRegister", cudaHostRegister(bytes.data(), bytes.size(), cudaHostRegisterPortable)));
  // The captured buffer keeps the memory mapped until it is unregistered.
  const std::shared_ptr<void> owner(bytes.data(), [device_index, buffer](void* start) {
    SelectDevice(device_index).IgnoreError();
    ConvertCudaError("cudaHostUnregister", cudaHostUnregister(start)).IgnoreError();
  });
  return Buffer(bytes, MemoryKind::kPinned, owner);
}

#else

namespace {

absl::Status MakeNoCudaError() {
  return absl::FailedPreconditionError("this build has no CUDA support");
}

}  // namespace

absl::StatusOr<std::string> GetGpuUuid(int /*device_index*/) { return MakeNoCudaError(); }

absl::StatusOr<ExportedGpuMemory> AllocateExportedGpuMemory(int /*device_index*/,
                                                            int64_t /*byte_count*/) {
  return MakeNoCudaError();
}

absl::StatusOr<Buffer> PinHostBuffer(int /*device_index*/, const Buffer& /*buffer*/) {
  return MakeNoCudaError();
}

#endif

}  // namespace slideaug
