#pragma once

#include <tiffio.h>

#include <memory>
#include <opencv2/core.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/base/files.h"
#include "core/base/rgb_image.h"

// The image file directories (IFDs) of a TIFF, through libtiff. A chunk is a tile or a strip.

namespace slideaug {

// Not thread-safe.
using TiffHandle = std::unique_ptr<TIFF, decltype(&TIFFClose)>;

// Returns a handle at the first directory, or null if `path` is not a readable TIFF.
TiffHandle OpenTiff(const Path& path);

// The tags of one directory that determine how its pixels are decoded.
struct TiffDirectory {
  // Reads the current directory of `tiff`.
  static TiffDirectory FromHandle(TIFF* tiff);

  bool IsJpeg2000() const;
  // True for RGB and YCbCr.
  bool HasColourSamples() const;

  uint64_t offset = 0;
  ImageSize size;
  cv::Size chunk_size;
  bool is_tiled = false;
  bool is_reduced_resolution = false;
  bool is_planar = false;
  int compression = COMPRESSION_NONE;
  int photometric = PHOTOMETRIC_MINISBLACK;
  int sample_count = 1;
  int bits_per_sample = 8;
  int sample_format = SAMPLEFORMAT_UINT;
  int alpha_type = EXTRASAMPLE_UNSPECIFIED;
  bool has_subsampled_chroma = false;
  std::string jpeg_tables;
  std::vector<uint64_t> subdirectory_offsets;
};

// Reads the top-level directories. `tiff` must be at the first one, and is left at the last one.
std::vector<TiffDirectory> ReadTopLevelDirectories(TIFF* tiff);

// Returns the compressed bytes of a chunk of the current directory.
absl::StatusOr<std::string> ReadRawChunk(TIFF* tiff, uint32_t chunk_index);

// Returns true if `directory` declares RGB but its JPEG streams hold YCbCr. Moves `tiff` to
// `directory`.
bool HasUndeclaredYCbCr(TIFF* tiff, const TiffDirectory& directory);

// Stops libtiff from printing diagnostics that do not identify the file. Failures are reported as
// statuses instead.
void DisableLibtiffLogging();

}  // namespace slideaug
