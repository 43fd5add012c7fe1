#include "core/models/views/device_pixels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "absl/status/status_macros.h"
#include "core/models/views/pixel_chunks.h"
#include "core/ops/images.h"

namespace slideaug {

void DeviceReadback::AddTensor(const at::Tensor& tensor, const DeviceExecutor& executor,
                               Callback callback) {
  at::Tensor host_tensor = executor.AllocateStagingTensor(tensor.sizes(), tensor.scalar_type());
  host_tensor.copy_(tensor, /*non_blocking=*/true);
  entries_.emplace_back(std::move(host_tensor), std::move(callback));
}

absl::Status DeviceReadback::RunCallbacks() {
  for (const auto& [host_tensor, callback] : std::exchange(entries_, {}))
    ABSL_RETURN_IF_ERROR(callback(host_tensor));
  return absl::OkStatus();
}

at::Tensor ViewChunkPixels(const PixelChunk& chunk, const Buffer& buffer, ImageSize size,
                           int64_t first_tile_index, int64_t tile_count, c10::Device device) {
  // With a target device, LibTorch does not query the driver for the owner of the address.
  return at::for_blob(GetTileData(chunk, buffer, size, first_tile_index),
                      {tile_count, size.height, size.width, 3})
      .options(at::TensorOptions(device).dtype(at::kByte))
      .target_device(device)
      .make_tensor();
}

at::Tensor ReadChunkPixels(const PixelChunk& chunk, int64_t first_tile_index, int64_t tile_count,
                           const DeviceExecutor& executor, DeviceReadback& readback) {
  const ImageSize size = chunk.size;
  if (chunk.format == PixelFormat())
    return ViewChunkPixels(chunk, chunk.input, size, first_tile_index, tile_count,
                           executor.device());
  at::Tensor pixels = at::empty({tile_count, size.height, size.width, 3},
                                at::TensorOptions(executor.device()).dtype(at::kByte));
  const at::Tensor is_invalid = ReadFormattedTiles(
      GetTileData(chunk, chunk.input, size, first_tile_index), chunk.format, pixels);
  if (!is_invalid.defined()) return pixels;
  const uint64_t first_index = chunk.first_index + first_tile_index;
  readback.AddTensor(is_invalid, executor, [first_index](const at::Tensor& host_tensor) {
    const std::span flags(host_tensor.const_data_ptr<uint8_t>(), host_tensor.numel());
    const auto flag = std::ranges::find(flags, 1);
    if (flag == flags.end()) return absl::OkStatus();
    return MakePixelRangeError(first_index + (flag - flags.begin()));
  });
  return pixels;
}

void WriteChunkPixels(const at::Tensor& pixels, const PixelChunk& chunk, int64_t first_tile_index) {
  WriteFormattedTiles(pixels, chunk.format,
                      GetTileData(chunk, chunk.output, GetImageSize(pixels), first_tile_index));
}

}  // namespace slideaug
