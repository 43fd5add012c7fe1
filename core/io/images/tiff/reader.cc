#include "core/io/images/tiff/reader.h"

#include <algorithm>
#include <atomic>

#include "absl/base/no_destructor.h"
#include "core/base/status.h"
#include "core/io/images/mat.h"
#include "core/io/images/tiff/chunk_cache.h"
#include "core/io/images/tiff/chunk_decoder.h"

namespace slideaug {
namespace {

// All readers share one cache, so that memory use is independent of the number of open files.
ChunkCache& GetSharedCache() {
  static absl::NoDestructor<ChunkCache> cache(int64_t{64} << 20);
  return *cache;
}

}  // namespace

absl::StatusOr<TiffReader> TiffReader::Open(const Path& path) {
  const TiffHandle tiff = OpenTiff(path);
  if (!tiff) return MakeInvalidArgumentError("not a TIFF, or the file is truncated");
  ABSL_ASSIGN_OR_RETURN(const TiffPyramid pyramid, ReadTiffPyramid(tiff.get()));
  return Create(path, pyramid, /*is_strict=*/false);
}

absl::StatusOr<TiffReader> TiffReader::OpenStrictJpegLevel(const Path& path) {
  const TiffHandle tiff = OpenTiff(path);
  if (!tiff) return MakeInvalidArgumentError("not a TIFF, or the file is truncated");
  const TiffDirectory directory = TiffDirectory::FromHandle(tiff.get());
  if (!directory.is_tiled || directory.is_planar || directory.compression != COMPRESSION_JPEG ||
      !directory.HasColourSamples() || directory.sample_count != 3 ||
      directory.bits_per_sample != 8)
    return MakeInvalidArgumentError("the first directory must have 8-bit colour JPEG tiles");
  return Create(path, {.levels = {{directory}}}, /*is_strict=*/true);
}

absl::StatusOr<TiffReader> TiffReader::Create(const Path& path, const TiffPyramid& pyramid,
                                              bool is_strict) {
  static std::atomic<uint64_t> next_cache_id = 0;
  const JpegWarnings jpeg_warnings =
      is_strict ? JpegWarnings::kReject : JpegWarnings::kAllowHarmless;
  TiffReader reader;
  reader.is_strict_ = is_strict;
  reader.cache_id_ = next_cache_id++;
  for (size_t level = 0; level < pyramid.levels.size(); ++level) {
    ABSL_ASSIGN_OR_RETURN(reader.levels_.emplace_back(),
                          TiffChunkDecoder::Create(path, pyramid, level, jpeg_warnings));
  }
  return reader;
}

std::vector<ImageSize> TiffReader::ListLevelSizes() const {
  std::vector<ImageSize> sizes(levels_.size());
  std::ranges::transform(levels_, sizes.begin(), &TiffChunkDecoder::size);
  return sizes;
}

absl::StatusOr<RgbImage> TiffReader::ReadRegion(int level, Area region) const {
  TiffChunkDecoder& decoder = *levels_[level];
  const auto [chunk_width, chunk_height] = decoder.chunk_size();
  RgbImage image =
      CreateWhiteImage({static_cast<int>(region.width), static_cast<int>(region.height)});
  const int64_t left = std::max<int64_t>(region.x, 0);
  const int64_t top = std::max<int64_t>(region.y, 0);
  const int64_t right = std::min<int64_t>(region.x + region.width, decoder.size().width);
  const int64_t bottom = std::min<int64_t>(region.y + region.height, decoder.size().height);
  if (is_strict_ && (right - left != region.width || bottom - top != region.height))
    return absl::OutOfRangeError("the region must lie within the image");
  for (int64_t y = top - top % chunk_height; y < bottom; y += chunk_height) {
    for (int64_t x = left - left % chunk_width; x < right; x += chunk_width) {
      const cv::Point corner(static_cast<int>(x), static_cast<int>(y));
      const auto decode_chunk = [&] { return decoder.DecodeChunk(corner); };
      // No adjacent region reads a chunk that lies within this one, and caching it would evict the
      // chunks that the next row of regions shares with this row.
      const bool is_interior =
          x >= left && y >= top && x + chunk_width <= right && y + chunk_height <= bottom;
      const absl::StatusOr<cv::Mat> chunk =
          is_interior
              ? ConvertExceptionsToStatus(absl::StatusCode::kDataLoss, decode_chunk)
              : GetSharedCache().GetOrDecode({cache_id_, level, corner.x, corner.y},
                                             int64_t{3} * chunk_width * chunk_height, decode_chunk);
      if (!chunk.ok()) {
        return AnnotateStatus(
            absl::StrCat("cannot decode the pixels at (", x, ", ", y, ") of level ", level),
            chunk.status());
      }
      if (is_strict_ && chunk->empty()) return absl::NotFoundError("the file omits a tile");
      CopyOverlap(*chunk, {static_cast<int>(x - region.x), static_cast<int>(y - region.y)},
                  AsMat(image));
    }
  }
  return image;
}

}  // namespace slideaug
