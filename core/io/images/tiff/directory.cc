#include "core/io/images/tiff/directory.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "core/base/status.h"
#include "core/io/images/jpeg.h"

namespace slideaug {
namespace {

// `Value` must be the type in which libtiff returns `tag`.
template <typename Value>
int GetIntegerTag(TIFF* tiff, uint32_t tag, Value default_value) {
  TIFFGetField(tiff, tag, &default_value);
  return static_cast<int>(std::min<int64_t>(default_value, INT32_MAX));
}

}  // namespace

void DisableLibtiffLogging() {
  static std::once_flag once;
  std::call_once(once, [] {
    TIFFSetWarningHandler(nullptr);
    TIFFSetErrorHandler(nullptr);
  });
}

TiffHandle OpenTiff(const Path& path) {
  DisableLibtiffLogging();
  // "m" disables memory mapping, and "O" loads the chunk offsets on demand.
  return {ValidateReadableFile(path).ok() ? TIFFOpen(path.c_str(), "rmO") : nullptr, TIFFClose};
}

TiffDirectory TiffDirectory::FromHandle(TIFF* tiff) {
  TiffDirectory directory{
      .offset = TIFFCurrentDirOffset(tiff),
      .size = {GetIntegerTag<uint32_t>(tiff, TIFFTAG_IMAGEWIDTH, 0),
               GetIntegerTag<uint32_t>(tiff, TIFFTAG_IMAGELENGTH, 0)},
      .is_tiled = TIFFIsTiled(tiff) != 0,
      .is_reduced_resolution =
          (GetIntegerTag<uint32_t>(tiff, TIFFTAG_SUBFILETYPE, 0) & FILETYPE_REDUCEDIMAGE) != 0,
      .is_planar = GetIntegerTag<uint16_t>(tiff, TIFFTAG_PLANARCONFIG, 0) == PLANARCONFIG_SEPARATE,
      .compression = GetIntegerTag<uint16_t>(tiff, TIFFTAG_COMPRESSION, COMPRESSION_NONE),
      .photometric = GetIntegerTag<uint16_t>(tiff, TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK),
      .sample_count = GetIntegerTag<uint16_t>(tiff, TIFFTAG_SAMPLESPERPIXEL, 1),
      .bits_per_sample = GetIntegerTag<uint16_t>(tiff, TIFFTAG_BITSPERSAMPLE, 1),
      .sample_format = GetIntegerTag<uint16_t>(tiff, TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_UINT)};
  const auto [width, height] = directory.size;
  directory.chunk_size =
      directory.is_tiled
          ? cv::Size(GetIntegerTag<uint32_t>(tiff, TIFFTAG_TILEWIDTH, 0),
                     GetIntegerTag<uint32_t>(tiff, TIFFTAG_TILELENGTH, 0))
          : cv::Size(width,
                     std::min(GetIntegerTag<uint32_t>(tiff, TIFFTAG_ROWSPERSTRIP, height), height));

  uint16_t count = 0;
  if (const uint16_t* types = nullptr;
      TIFFGetField(tiff, TIFFTAG_EXTRASAMPLES, &count, &types) == 1 && count > 0)
    directory.alpha_type = types[0];
  if (const uint64_t* offsets = nullptr; TIFFGetField(tiff, TIFFTAG_SUBIFD, &count, &offsets) == 1)
    directory.subdirectory_offsets.assign(offsets, offsets + count);
  if (uint16_t horizontal = 1, vertical = 1; directory.photometric == PHOTOMETRIC_YCBCR) {
    TIFFGetFieldDefaulted(tiff, TIFFTAG_YCBCRSUBSAMPLING, &horizontal, &vertical);
    directory.has_subsampled_chroma = horizontal > 1 || vertical > 1;
  }
  uint32_t byte_count = 0;
  if (const char* tables = nullptr;
      directory.compression == COMPRESSION_JPEG &&
      TIFFGetField(tiff, TIFFTAG_JPEGTABLES, &byte_count, &tables) == 1)
    directory.jpeg_tables.assign(tables, byte_count);
  return directory;
}

bool TiffDirectory::IsJpeg2000() const {
  return std::ranges::contains(std::array{33003, 33004, 33005, COMPRESSION_JP2000}, compression);
}

bool TiffDirectory::HasColourSamples() const {
  return (photometric == PHOTOMETRIC_RGB || photometric == PHOTOMETRIC_YCBCR) && sample_count >= 3;
}

std::vector<TiffDirectory> ReadTopLevelDirectories(TIFF* tiff) {
  std::vector<TiffDirectory> directories = {TiffDirectory::FromHandle(tiff)};
  while (TIFFReadDirectory(tiff) == 1) directories.push_back(TiffDirectory::FromHandle(tiff));
  return directories;
}

absl::StatusOr<std::string> ReadRawChunk(TIFF* tiff, uint32_t chunk_index) {
  const uint64_t byte_count = TIFFGetStrileByteCount(tiff, chunk_index);
  if (byte_count <= TIFFGetSizeProc(tiff)(TIFFClientdata(tiff))) {
    std::string bytes(byte_count, '\0');
    const auto read_chunk = TIFFIsTiled(tiff) != 0 ? TIFFReadRawTile : TIFFReadRawStrip;
    if (read_chunk(tiff, chunk_index, bytes.data(), std::ssize(bytes)) == std::ssize(bytes))
      return bytes;
  }
  return absl::DataLossError("the file is truncated");
}

bool HasUndeclaredYCbCr(TIFF* tiff, const TiffDirectory& directory) {
  if (directory.compression != COMPRESSION_JPEG || directory.photometric != PHOTOMETRIC_RGB ||
      TIFFSetSubDirectory(tiff, directory.offset) != 1)
    return false;
  const uint32_t chunk_count =
      directory.is_tiled ? TIFFNumberOfTiles(tiff) : TIFFNumberOfStrips(tiff);
  for (uint32_t chunk_index = 0; chunk_index < chunk_count; ++chunk_index) {
    int has_error = 0;
    if (TIFFGetStrileByteCountWithErr(tiff, chunk_index, &has_error) > 0 || has_error != 0)
      return HasYCbCrJpegHeader(ReadRawChunk(tiff, chunk_index).value_or(""),
                                directory.jpeg_tables);
  }
  return false;
}

}  // namespace slideaug
