#include "core/io/images/codec.h"

#include <algorithm>
#include <limits>
#include <mutex>
#include <opencv2/core.hpp>
#include <opencv2/core/utils/logger.hpp>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#include <vector>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/io/images/image_header.h"
#include "core/io/images/jpeg.h"
#include "core/io/images/mat.h"
#include "core/io/images/tiff/header.h"
#include "core/io/images/tiff/reader.h"

namespace slideaug {
namespace {

absl::Status ValidatePixelCount(ImageSize size) {
  if (size.pixels() <= kMaxImagePixels) return absl::OkStatus();
  return MakeInvalidArgumentError(
      "an image must have at most ", kMaxImagePixels / 1'000'000, " megapixels; got ", size.width,
      " x ", size.height,
      "; convert a slide to a tiled TIFF with `vips tiffsave --tile --pyramid`");
}

// Round-trips through PNG, because OpenCV applies the EXIF orientation only while decoding, and
// only in modes that drop the alpha channel.
cv::Mat ApplyExifOrientation(const cv::Mat& opaque_pixels, const cv::Mat& exif) {
  std::vector<uchar> png;
  cv::imencodeWithMetadata(".png", opaque_pixels, {cv::IMAGE_METADATA_EXIF}, std::vector{exif},
                           png);
  return cv::imdecode(png, cv::IMREAD_COLOR);
}

absl::StatusOr<RgbImage> DecodeImageBytes(std::string_view bytes) {
  // OpenCV's warnings do not identify the image. Failures are reported as statuses instead.
  static std::once_flag disable_logging_once;
  std::call_once(disable_logging_once, cv::utils::logging::setLogLevel,
                 cv::utils::logging::LOG_LEVEL_SILENT);
  if (bytes.empty()) return MakeInvalidArgumentError("the image is empty");
  if (bytes.size() > std::numeric_limits<int>::max())
    return MakeInvalidArgumentError("an encoded image must be smaller than 2 GiB; got ",
                                    bytes.size(), " bytes");
  const bool is_jpeg = bytes.starts_with("\xFF\xD8");
  const ImageSize size = is_jpeg ? ParseJpegSize(bytes) : ParsePngSize(bytes);
  ABSL_RETURN_IF_ERROR(ValidatePixelCount(size));
  if (is_jpeg) {
    // OpenCV accepts corrupt JPEG data, so it decodes only what needs its conversions.
    const absl::StatusOr<cv::Mat> pixels =
        DecodeJpegStream(bytes, /*tables=*/"",
                         /*is_declared_rgb=*/false, kMaxImagePixels);
    if (!pixels.ok()) {
      return MakeInvalidArgumentError("not an image, or the file is truncated or corrupt (",
                                      pixels.status().message(), ")");
    }
    if (pixels->channels() == 3 && !bytes.contains("Exif"))
      return RgbImage{{pixels->cols, pixels->rows},
                      std::string(pixels->ptr<char>(), 3 * pixels->total())};
  }
  std::vector<int> metadata_types;
  std::vector<cv::Mat> metadata;
  cv::Mat pixels = cv::imdecodeWithMetadata(
      cv::_InputArray(reinterpret_cast<const uchar*>(bytes.data()), static_cast<int>(bytes.size())),
      metadata_types, metadata, is_jpeg ? cv::IMREAD_COLOR : cv::IMREAD_UNCHANGED);
  if (pixels.empty()) return MakeInvalidArgumentError("not an image, or the file is truncated");
  // libtiff returns 8-bit TIFF pixels with premultiplied alpha.
  const bool is_premultiplied =
      pixels.depth() == CV_8U && (bytes.starts_with("II") || bytes.starts_with("MM"));
  if (pixels.depth() == CV_16U) pixels.convertTo(pixels, CV_8U, 1.0 / 257);
  if (pixels.depth() != CV_8U)
    return MakeInvalidArgumentError(
        "pixels must be unsigned with 8 or 16 bits per channel; got signed, wider or "
        "floating-point pixels");
  if (pixels.channels() == 4) pixels = CompositeOnWhite(pixels, is_premultiplied);
  if (const auto exif = std::ranges::find(metadata_types, cv::IMAGE_METADATA_EXIF);
      exif != metadata_types.end() && !is_jpeg) {
    pixels = ApplyExifOrientation(pixels, metadata[exif - metadata_types.begin()]);
  }
  RgbImage image = CreateWhiteImage({pixels.cols, pixels.rows});
  cv::cvtColor(pixels, AsMat(image),
               pixels.channels() == 1 ? cv::COLOR_GRAY2RGB : cv::COLOR_BGR2RGB);
  return image;
}

absl::StatusOr<RgbImage> ReadWithTiffReader(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const TiffReader reader, TiffReader::Open(path));
  const ImageSize size = reader.ListLevelSizes()[0];
  ABSL_RETURN_IF_ERROR(ValidatePixelCount(size));
  return reader.ReadRegion(/*level=*/0, {0, 0, size.width, size.height});
}

}  // namespace

absl::StatusOr<RgbImage> DecodeImage(std::string_view bytes) {
  return ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument,
                                   [&] { return DecodeImageBytes(bytes); });
}

absl::StatusOr<std::string> EncodeImage(const RgbImage& image, const std::string& extension) {
  return ConvertExceptionsToStatus(
      absl::StatusCode::kInvalidArgument, [&]() -> absl::StatusOr<std::string> {
        cv::Mat bgr;
        cv::cvtColor(AsMat(image), bgr, cv::COLOR_RGB2BGR);
        std::vector<uchar> bytes;
        if (!cv::imencode(extension, bgr, bytes))
          return MakeInvalidArgumentError("cannot be encoded as ", extension);
        return std::string(bytes.begin(), bytes.end());
      });
}

absl::StatusOr<RgbImage> ReadImage(const Path& path) {
  if (GetExtension(path).starts_with(".tif") &&
      ReadTiffHeader(path).value_or(TiffHeader()).requires_tiff_reader)
    return AnnotateStatus(path.string(), ReadWithTiffReader(path));
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, AnnotateStatus(path.string(), ReadFile(path)));
  return AnnotateStatus(path.string(), DecodeImage(bytes));
}

absl::Status ValidateImageExtension(const Path& path) {
  if (std::ranges::contains(kImageExtensions, GetExtension(path))) return absl::OkStatus();
  return MakeInvalidArgumentError(path.string(), ": an image's extension must be one of ",
                                  absl::StrJoin(kImageExtensions, ", "));
}

absl::Status WriteImage(const RgbImage& image, const Path& path) {
  ABSL_RETURN_IF_ERROR(ValidateImageExtension(path));
  return WriteAtomically(path, [&](const Path& temporary_path) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const std::string bytes, EncodeImage(image, GetExtension(path)));
    return WriteFile(temporary_path, {bytes});
  });
}

}  // namespace slideaug
