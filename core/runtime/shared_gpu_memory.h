#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "core/base/buffer.h"

// Memory that a GPU of this process shares with another process. These functions, and the release
// of their buffers, may wait for the whole device. They fail in a build without CUDA.

namespace slideaug {

struct ExportedGpuMemory {
  Buffer buffer;
  std::string ipc_handle;  // The bytes of a cudaIpcMemHandle_t.
};

// Returns 16 bytes, which identify the GPU whatever CUDA_VISIBLE_DEVICES is.
absl::StatusOr<std::string> GetGpuUuid(int device_index);

// The memory is filled with zeros. `byte_count` must be a multiple of 2 MiB, because the driver
// exports whole blocks of that size, including any other allocations in them.
absl::StatusOr<ExportedGpuMemory> AllocateExportedGpuMemory(int device_index, int64_t byte_count);

// Returns the memory of `buffer`, page-locked for all GPUs until the last copy is destroyed.
absl::StatusOr<Buffer> PinHostBuffer(int device_index, const Buffer& buffer);

}  // namespace slideaug
