#include "core/io/images/tiff/chunk_decoder.h"

#include <opencv2/imgproc.hpp>

#include "core/base/status.h"
#include "core/io/images/codec.h"
#include "core/io/images/jpeg2000.h"
#include "core/io/images/mat.h"

namespace slideaug {
namespace {

// Aperio's code for YCbCr samples, and Bio-Formats' for lossless RGB with a colour transform.
constexpr int kJpeg2000YCbCr = 33003;

absl::Status ValidateDirectory(const TiffDirectory& directory, const TiffDirectory& first_plane) {
  const auto make_error = [](const auto&... parts) {
    return MakeInvalidArgumentError(parts...,
                                    "; export the image as tiled 8-bit RGB with JPEG, JPEG 2000, "
                                    "LZW, deflate or zstd compression");
  };
  const bool is_decoded_by_libtiff =
      !directory.IsJpeg2000() && directory.compression != COMPRESSION_JPEG;
  if (is_decoded_by_libtiff && (directory.compression == COMPRESSION_OJPEG ||
                                TIFFIsCODECConfigured(directory.compression) != 1))
    return make_error("TIFF compression ", directory.compression, " is not supported");
  if (directory.sample_format != SAMPLEFORMAT_UINT ||
      (directory.bits_per_sample != 8 && directory.bits_per_sample != 16)) {
    return make_error("samples must be unsigned integers of 8 or 16 bits; got ",
                      directory.bits_per_sample, " bits with SampleFormat ",
                      directory.sample_format);
  }
  if (directory.sample_count > (directory.photometric == PHOTOMETRIC_YCBCR ? 3 : 4))
    return make_error("has ", directory.sample_count, " samples per pixel, which is not RGB");
  if (directory.has_subsampled_chroma && is_decoded_by_libtiff)
    return make_error("subsampled YCbCr requires JPEG or JPEG 2000 compression");
  const auto [chunk_width, chunk_height] = directory.chunk_size;
  if (directory.chunk_size.empty() || int64_t{chunk_width} * chunk_height > kMaxImagePixels)
    return make_error("cannot read tiles or strips of ", chunk_width, " x ", chunk_height);
  if (directory.size != first_plane.size || directory.chunk_size != first_plane.chunk_size ||
      directory.bits_per_sample != first_plane.bits_per_sample)
    return make_error("the colour planes differ in size or bit depth");
  return absl::OkStatus();
}

int GetChunkType(const TiffDirectory& directory) {
  return CV_MAKETYPE(directory.bits_per_sample == 8 ? CV_8U : CV_16U,
                     directory.is_planar ? 1 : directory.sample_count);
}

}  // namespace

absl::StatusOr<std::unique_ptr<TiffChunkDecoder>> TiffChunkDecoder::Create(
    const Path& path, const TiffPyramid& pyramid, size_t level, JpegWarnings jpeg_warnings) {
  const std::vector<TiffDirectory>& planes = pyramid.levels[level];
  for (const TiffDirectory& plane : planes)
    ABSL_RETURN_IF_ERROR(ValidateDirectory(plane, planes[0]));
  auto decoder = std::make_unique<TiffChunkDecoder>();
  decoder->path_ = path;
  decoder->planes_ = planes;
  decoder->significant_bits_ =
      pyramid.significant_bits >= 8 && pyramid.significant_bits < planes[0].bits_per_sample
          ? pyramid.significant_bits
          : planes[0].bits_per_sample;
  decoder->is_libvips_jpeg2000_ = pyramid.is_libvips_jpeg2000;
  decoder->jpeg_warnings_ = jpeg_warnings;
  const absl::MutexLock lock(decoder->mutex_);
  decoder->idle_handles_.resize(planes.size());
  return decoder;
}

absl::StatusOr<cv::Mat> TiffChunkDecoder::DecodeChunk(cv::Point corner) {
  const cv::Rect visible_rect({},
                              cv::Size(std::min(chunk_size().width, size().width - corner.x),
                                       std::min(chunk_size().height, size().height - corner.y)));
  std::vector<cv::Mat> parts;
  Samples samples;
  for (size_t plane_index = 0; plane_index < planes_.size(); ++plane_index) {
    const TiffDirectory& plane = planes_[plane_index];
    for (int sample_index = 0; sample_index < (plane.is_planar ? plane.sample_count : 1);
         ++sample_index) {
      ABSL_ASSIGN_OR_RETURN(samples, ReadSamples(plane_index, sample_index, corner));
      if (samples.pixels.empty()) return cv::Mat();
      if (samples.pixels.type() != GetChunkType(plane) ||
          samples.pixels.cols < visible_rect.width || samples.pixels.rows < visible_rect.height) {
        return absl::DataLossError(
            "the compressed data does not have the size and sample type of the TIFF tags");
      }
      parts.push_back(samples.pixels(visible_rect));
    }
  }
  samples.pixels = parts[0];
  if (parts.size() > 1) cv::merge(parts, samples.pixels);
  return ConvertToRgb(samples);
}

absl::StatusOr<TiffChunkDecoder::Samples> TiffChunkDecoder::ReadSamples(size_t plane_index,
                                                                        int sample_index,
                                                                        cv::Point corner) {
  const TiffDirectory& directory = planes_[plane_index];
  TiffHandle tiff(nullptr, TIFFClose);
  if (const absl::MutexLock lock(mutex_); !idle_handles_[plane_index].empty()) {
    tiff = std::move(idle_handles_[plane_index].back());
    idle_handles_[plane_index].pop_back();
  }
  if (!tiff) {
    tiff = OpenTiff(path_);
    if (!tiff || TIFFSetSubDirectory(tiff.get(), directory.offset) != 1)
      return absl::DataLossError("cannot reopen the file");
  }
  const uint32_t chunk_index =
      directory.is_tiled ? TIFFComputeTile(tiff.get(), corner.x, corner.y, 0, sample_index)
                         : TIFFComputeStrip(tiff.get(), corner.y, sample_index);
  ABSL_ASSIGN_OR_RETURN(Samples samples, DecodeSamples(tiff.get(), directory, chunk_index));
  const absl::MutexLock lock(mutex_);
  idle_handles_[plane_index].push_back(std::move(tiff));
  return samples;
}

absl::StatusOr<TiffChunkDecoder::Samples> TiffChunkDecoder::DecodeSamples(
    TIFF* tiff, const TiffDirectory& directory, uint32_t chunk_index) const {
  int has_error = 0;
  if (TIFFGetStrileByteCountWithErr(tiff, chunk_index, &has_error) == 0) {
    if (has_error != 0) return absl::DataLossError("the file is truncated");
    return Samples();
  }
  Samples samples{.is_ycbcr = directory.photometric == PHOTOMETRIC_YCBCR};
  if (directory.compression != COMPRESSION_JPEG && !directory.IsJpeg2000()) {
    samples.pixels.create(directory.chunk_size, GetChunkType(directory));
    const auto decode_chunk = directory.is_tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip;
    const auto byte_count =
        static_cast<tmsize_t>(samples.pixels.total() * samples.pixels.elemSize());
    if (decode_chunk(tiff, chunk_index, samples.pixels.data, byte_count) < 0)
      return absl::DataLossError("the file is corrupt or truncated");
    return samples;
  }

  // libtiff has no JPEG 2000 codec, and its JPEG codec trusts the photometric interpretation.
  ABSL_ASSIGN_OR_RETURN(const std::string stream, ReadRawChunk(tiff, chunk_index));
  if (directory.IsJpeg2000()) {
    ABSL_ASSIGN_OR_RETURN(samples.pixels, DecodeJpeg2000Stream(stream, directory.chunk_size));
    if (samples.pixels.channels() == 3) {
      samples.is_ycbcr =
          is_libvips_jpeg2000_ ||
          DecodesToYCbCr(stream, samples.is_ycbcr || directory.compression == kJpeg2000YCbCr);
    }
  } else {
    ABSL_ASSIGN_OR_RETURN(samples.pixels,
                          DecodeJpegStream(stream, directory.jpeg_tables,
                                           /*is_declared_rgb=*/!samples.is_ycbcr,
                                           directory.chunk_size.area(), jpeg_warnings_));
    if (samples.pixels.channels() == 3) samples.is_ycbcr = false;
  }
  return samples;
}

cv::Mat TiffChunkDecoder::ConvertToRgb(const Samples& samples) const {
  cv::Mat pixels = samples.pixels;
  if (pixels.depth() != CV_8U)
    pixels.convertTo(pixels, CV_8U, 255.0 / ((1 << significant_bits_) - 1));
  if (samples.is_ycbcr) ConvertYCbCrToRgb(pixels);
  if (pixels.channels() == 3) return pixels;
  if (const int alpha_type = planes_[0].alpha_type; alpha_type != EXTRASAMPLE_UNSPECIFIED)
    return CompositeOnWhite(pixels, /*is_premultiplied=*/alpha_type == EXTRASAMPLE_ASSOCALPHA);
  cv::cvtColor(pixels, pixels, cv::COLOR_RGBA2RGB);
  return pixels;
}

}  // namespace slideaug
