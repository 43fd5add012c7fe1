#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "core/api/pixel_chunk.h"
#include "core/transforms/pixels/pixel_span.h"

// Validates a PixelChunk, and accesses one in host memory. See device_pixels.h for device memory.
// In every function, `tile_index` counts from the chunk's first tile.

namespace slideaug {

inline constexpr int64_t kMaxChunkTileCount = 1 << 20;

// Checks the tile count, size and format, the length of `input`, and the alignment and location of
// both buffers. The other functions require a chunk that has passed.
absl::Status ValidatePixelChunk(const PixelChunk& chunk);

int64_t GetTileByteCount(ImageSize size, PixelFormat format);

// Returns the part of `chunk.output` that the results occupy, or an error if it is too short.
absl::StatusOr<Buffer> SliceChunkOutput(const PixelChunk& chunk, int64_t bytes_per_tile);

// Returns the address of a tile of `size` in one of the buffers of `chunk`.
std::byte* GetTileData(const PixelChunk& chunk, const Buffer& buffer, ImageSize size,
                       int64_t tile_index);

// Fails if a floating-point value is out of range; see IsValidUnitValue.
absl::Status ReadChunkTile(const PixelChunk& chunk, int64_t tile_index, PixelSpan image);
absl::StatusOr<RgbImage> ReadChunkTile(const PixelChunk& chunk, int64_t tile_index);

// Writes to `chunk.output`, all of whose tiles have the size of `image`.
void WriteChunkTile(ConstPixelSpan image, const PixelChunk& chunk, int64_t tile_index);

// The error for a tile with an out-of-range value.
absl::Status MakePixelRangeError(uint64_t request_tile_index);

}  // namespace slideaug
