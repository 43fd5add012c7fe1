#include "core/models/views/pixel_chunks.h"

#include "core/base/status.h"
#include "core/io/images/tile_codec.h"
#include "core/transforms/pixels/formats.h"

namespace slideaug {
namespace {

uintptr_t GetAddress(const Buffer& buffer) {
  return reinterpret_cast<uintptr_t>(buffer.GetBytes().data());
}

std::string DescribeLocation(const Buffer& buffer) {
  return buffer.is_on_device() ? absl::StrCat("cuda:", buffer.device_index()) : "the host";
}

absl::Status ValidateBuffers(const PixelChunk& chunk) {
  const Buffer& input = chunk.input;
  const Buffer& output = chunk.output;
  if (DescribeLocation(input) != DescribeLocation(output)) {
    return MakeInvalidArgumentError("the output must be on ", DescribeLocation(input),
                                    ", like the tiles; got ", DescribeLocation(output));
  }
  const DTypeInfo& dtype = Info(chunk.format.dtype);
  if (GetAddress(input) % dtype.size != 0 || GetAddress(output) % dtype.size != 0) {
    return MakeInvalidArgumentError("the addresses of ", dtype.name,
                                    " tiles and of their output must be multiples of ", dtype.size);
  }
  if (GetAddress(input) < GetAddress(output) + output.byte_count() &&
      GetAddress(output) < GetAddress(input) + input.byte_count())
    return MakeInvalidArgumentError("the output must not overlap the tiles");
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidatePixelChunk(const PixelChunk& chunk) {
  const auto [width, height] = chunk.size;
  if (chunk.tile_count < 1 || chunk.tile_count > kMaxChunkTileCount) {
    return MakeInvalidArgumentError("a chunk must have 1 to ", kMaxChunkTileCount, " tiles; got ",
                                    chunk.tile_count);
  }
  ABSL_RETURN_IF_ERROR(ValidateTileSize(chunk.size));
  const DType dtype = chunk.format.dtype;
  if (dtype != DType::kUInt8 && !IsFloat(dtype)) {
    return MakeInvalidArgumentError("tile dtype must be uint8 or floating-point; got ",
                                    Info(dtype).name);
  }
  // The limits above rule out an overflow.
  const int64_t byte_count = chunk.tile_count * GetTileByteCount(chunk.size, chunk.format);
  if (chunk.input.byte_count() != byte_count) {
    return MakeInvalidArgumentError(chunk.tile_count, " ", Info(dtype).name, " tiles of ", width,
                                    " x ", height, " pixels must have ", byte_count, " bytes; got ",
                                    chunk.input.byte_count());
  }
  return ValidateBuffers(chunk);
}

int64_t GetTileByteCount(ImageSize size, PixelFormat format) {
  return 3 * size.pixels() * Info(format.dtype).size;
}

absl::StatusOr<Buffer> SliceChunkOutput(const PixelChunk& chunk, int64_t bytes_per_tile) {
  const int64_t byte_count = chunk.tile_count * bytes_per_tile;
  if (chunk.output.byte_count() < byte_count) {
    return MakeInvalidArgumentError("the output for ", chunk.tile_count,
                                    " tiles must have at least ", byte_count, " bytes; got ",
                                    chunk.output.byte_count());
  }
  return chunk.output.Slice(0, byte_count);
}

std::byte* GetTileData(const PixelChunk& chunk, const Buffer& buffer, ImageSize size,
                       int64_t tile_index) {
  return buffer.GetBytes().data() + tile_index * GetTileByteCount(size, chunk.format);
}

absl::Status ReadChunkTile(const PixelChunk& chunk, int64_t tile_index, PixelSpan image) {
  if (ConvertFromFormat(GetTileData(chunk, chunk.input, chunk.size, tile_index), chunk.format,
                        image))
    return absl::OkStatus();
  return MakePixelRangeError(chunk.first_index + tile_index);
}

absl::StatusOr<RgbImage> ReadChunkTile(const PixelChunk& chunk, int64_t tile_index) {
  RgbImage image{chunk.size, std::string(3 * chunk.size.pixels(), 0)};
  ABSL_RETURN_IF_ERROR(ReadChunkTile(chunk, tile_index, image));
  return image;
}

void WriteChunkTile(ConstPixelSpan image, const PixelChunk& chunk, int64_t tile_index) {
  ConvertToFormat(image, chunk.format, GetTileData(chunk, chunk.output, image.size, tile_index));
}

absl::Status MakePixelRangeError(uint64_t request_tile_index) {
  return MakeInvalidArgumentError(
      "floating-point tile values must be in [0, 1]; got NaN or a value outside [", kMinUnitValue,
      ", ", kMaxUnitValue, "] in tile ", request_tile_index, "; stylize before normalizing");
}

}  // namespace slideaug
