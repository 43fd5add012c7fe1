#include "core/io/images/tiff/header.h"

#include <algorithm>
#include <array>

#include "core/io/images/tiff/directory.h"
#include "core/io/images/tiff/pyramid.h"

namespace slideaug {
namespace {

// The compression schemes that every build of libtiff decodes, including OpenSlide's.
constexpr std::array kCommonCompressions = {
    COMPRESSION_NONE,    COMPRESSION_LZW,           COMPRESSION_OJPEG,   COMPRESSION_JPEG,
    COMPRESSION_DEFLATE, COMPRESSION_ADOBE_DEFLATE, COMPRESSION_PACKBITS};

std::optional<Resolution> ReadResolutionTags(TIFF* tiff) {
  constexpr double kMaxScannerMpp = 20;  // Excludes print resolutions: 1,200 dpi is 21 mpp.
  uint16_t unit = RESUNIT_NONE;
  float x_resolution = 0;
  float y_resolution = 0;
  TIFFGetField(tiff, TIFFTAG_RESOLUTIONUNIT, &unit);
  TIFFGetField(tiff, TIFFTAG_XRESOLUTION, &x_resolution);
  TIFFGetField(tiff, TIFFTAG_YRESOLUTION, &y_resolution);
  const double micrometres_per_unit = unit == RESUNIT_INCH ? 25'400 : 10'000;
  if (unit == RESUNIT_NONE || micrometres_per_unit >= kMaxScannerMpp * x_resolution)
    return std::nullopt;
  return Resolution{micrometres_per_unit / x_resolution,
                    micrometres_per_unit / (y_resolution > 0 ? y_resolution : x_resolution)};
}

}  // namespace

std::optional<TiffHeader> ReadTiffHeader(const Path& path) {
  const TiffHandle tiff = OpenTiff(path);
  if (!tiff) return std::nullopt;
  const std::vector<OmeImage> images = ReadOmeImages(tiff.get());
  TiffHeader header{.is_ome = !images.empty()};
  if (header.is_ome) {
    // Reading the tags of the first directory instead is harmless: TiffReader reports the error.
    const auto index = static_cast<tdir_t>(images[0].channels[0].directory_index.value_or(0));
    if (TIFFSetDirectory(tiff.get(), index) != 1) TIFFSetDirectory(tiff.get(), 0);
    header.resolution = images[0].resolution;
  }
  if (!header.resolution) header.resolution = ReadResolutionTags(tiff.get());
  const TiffDirectory directory = TiffDirectory::FromHandle(tiff.get());
  const bool has_grey_samples = directory.photometric == PHOTOMETRIC_MINISBLACK ||
                                directory.photometric == PHOTOMETRIC_MINISWHITE;
  const bool has_channels = has_grey_samples && header.is_ome && images[0].sample_count > 1;
  header.size = directory.size;
  header.is_tiled = directory.is_tiled;
  header.is_greyscale = has_grey_samples && !has_channels;
  header.requires_tiff_reader =
      has_channels || (directory.HasColourSamples() &&
                       (header.is_ome || !directory.subdirectory_offsets.empty() ||
                        !std::ranges::contains(kCommonCompressions, directory.compression) ||
                        HasUndeclaredYCbCr(tiff.get(), directory)));
  return header;
}

}  // namespace slideaug
