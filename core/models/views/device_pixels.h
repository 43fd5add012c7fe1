#pragma once

#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "core/api/pixel_chunk.h"
#include "core/ops/view_passes.h"
#include "core/runtime/device_executor.h"

// Converts a validated PixelChunk on an executor's device to and from contiguous uint8 (N, H, W, 3)
// tensors. No function waits for the device. With a CPU executor, the same code takes host memory.

namespace slideaug {

// Small results that the host reads after the device has finished. A task owns one.
class DeviceReadback {
 public:
  using Callback = std::function<absl::Status(const at::Tensor& host_tensor)>;

  // Starts to copy `tensor` to the host.
  void AddTensor(const at::Tensor& tensor, const DeviceExecutor& executor, Callback callback);

  // Returns the first error of the callbacks. Call it in Task::Postprocess.
  absl::Status RunCallbacks();

 private:
  std::vector<std::pair<at::Tensor, Callback>> entries_;
};

// Returns `tile_count` tiles from `first_tile_index`, which counts from the chunk's first tile. The
// result may alias `chunk.input`, so it must not be modified. `readback` reports out-of-range
// values.
at::Tensor ReadChunkPixels(const PixelChunk& chunk, int64_t first_tile_index, int64_t tile_count,
                           const DeviceExecutor& executor, DeviceReadback& readback);

// Returns tiles of `size` in one of the buffers of `chunk`, whose format must be the default.
at::Tensor ViewChunkPixels(const PixelChunk& chunk, const Buffer& buffer, ImageSize size,
                           int64_t first_tile_index, int64_t tile_count, c10::Device device);

// Writes to `chunk.output`, all of whose tiles have the size of those in `pixels`.
void WriteChunkPixels(const at::Tensor& pixels, const PixelChunk& chunk, int64_t first_tile_index);

}  // namespace slideaug
