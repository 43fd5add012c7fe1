#pragma once

#include <memory>
#include <opencv2/core.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "core/io/images/jpeg.h"
#include "core/io/images/tiff/pyramid.h"

namespace slideaug {

// Decodes the chunks (tiles or strips) of one level of a TIFF to 8-bit RGB, with libtiff, libjpeg
// or OpenJPEG. Thread-safe.
class TiffChunkDecoder {
 public:
  // Fails if the level's compression or sample type is unsupported.
  static absl::StatusOr<std::unique_ptr<TiffChunkDecoder>> Create(const Path& path,
                                                                  const TiffPyramid& pyramid,
                                                                  size_t level,
                                                                  JpegWarnings jpeg_warnings);

  ImageSize size() const { return planes_[0].size; }
  cv::Size chunk_size() const { return planes_[0].chunk_size; }

  // Returns the part of the chunk at the pixel `corner` that is inside the image, or an empty
  // matrix if the file omits that chunk.
  absl::StatusOr<cv::Mat> DecodeChunk(cv::Point corner);

 private:
  struct Samples {
    cv::Mat pixels;  // Empty for an omitted chunk.
    bool is_ycbcr = false;
  };

  absl::StatusOr<Samples> ReadSamples(size_t plane_index, int sample_index, cv::Point corner);
  absl::StatusOr<Samples> DecodeSamples(TIFF* tiff, const TiffDirectory& directory,
                                        uint32_t chunk_index) const;
  cv::Mat ConvertToRgb(const Samples& samples) const;

  Path path_;
  std::vector<TiffDirectory> planes_;
  int significant_bits_ = 8;
  bool is_libvips_jpeg2000_ = false;
  JpegWarnings jpeg_warnings_ = JpegWarnings::kAllowHarmless;
  absl::Mutex mutex_;
  // For each plane, the handles at its directory that no thread is using.
  std::vector<std::vector<TiffHandle>> idle_handles_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace slideaug
