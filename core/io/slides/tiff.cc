#include "core/io/slides/tiff.h"

#include "core/io/images/mat.h"
#include "core/io/images/tiff/directory.h"

namespace slideaug {
namespace {

constexpr int kTileSide = 256;

bool WriteTiffFile(const RgbImage& image, double mpp, const Path& path) {
  const TiffHandle tiff(TIFFOpen(path.c_str(), "w"), TIFFClose);
  if (!tiff) return false;
  const auto [width, height] = image.size;
  for (const auto& [tag, value] :
       std::initializer_list<std::pair<int, int>>{{TIFFTAG_IMAGEWIDTH, width},
                                                  {TIFFTAG_IMAGELENGTH, height},
                                                  {TIFFTAG_TILEWIDTH, kTileSide},
                                                  {TIFFTAG_TILELENGTH, kTileSide},
                                                  {TIFFTAG_SAMPLESPERPIXEL, 3},
                                                  {TIFFTAG_BITSPERSAMPLE, 8},
                                                  {TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_RGB},
                                                  {TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG},
                                                  {TIFFTAG_COMPRESSION, COMPRESSION_LZW},
                                                  {TIFFTAG_RESOLUTIONUNIT, RESUNIT_CENTIMETER}}) {
    TIFFSetField(tiff.get(), tag, value);
  }
  for (const int tag : {TIFFTAG_XRESOLUTION, TIFFTAG_YRESOLUTION})
    TIFFSetField(tiff.get(), tag, 10'000 / mpp);

  for (int y = 0; y < height; y += kTileSide) {
    for (int x = 0; x < width; x += kTileSide) {
      RgbImage tile = CreateWhiteImage({kTileSide, kTileSide});
      CopyOverlap(AsMat(image), {-x, -y}, AsMat(tile));
      if (TIFFWriteTile(tiff.get(), tile.bytes.data(), x, y, 0, 0) < 0) return false;
    }
  }
  return TIFFFlush(tiff.get()) == 1;
}

}  // namespace

absl::Status WriteTiledTiff(const RgbImage& image, double mpp, const Path& path) {
  return WriteAtomically(path, [&](const Path& temporary_path) {
    return WriteTiffFile(image, mpp, temporary_path) ? absl::OkStatus()
                                                     : absl::DataLossError("cannot be written");
  });
}

}  // namespace slideaug
