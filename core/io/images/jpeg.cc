#include "core/io/images/jpeg.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <stdexcept>
// Requires the declarations of <cstdio>.
#include <jpeglib.h>
// Numbers its messages by the configuration in <jpeglib.h>.
#include <jerror.h>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

// libjpeg requires that its error handler does not return.
[[noreturn]] void ThrowJpegError(j_common_ptr codec) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  codec->err->format_message(codec, message.data());
  throw std::runtime_error(absl::StrCat("invalid JPEG data: ", message.data()));
}

// A negative level is a warning. After most of them, libjpeg would output grey or shifted blocks.
void ThrowOnJpegWarning(j_common_ptr codec, int message_level) {
  constexpr std::array kHarmlessWarnings = {JWRN_EXTRANEOUS_DATA, JWRN_JFIF_MAJOR,
                                            JWRN_NOT_SEQUENTIAL};
  if (message_level < 0 && !std::ranges::contains(kHarmlessWarnings, codec->err->msg_code))
    ThrowJpegError(codec);
}

void ThrowOnAnyJpegWarning(j_common_ptr codec, int message_level) {
  if (message_level < 0) ThrowJpegError(codec);
}

// Calls `body` with a decoder that has read the header of `stream`. `body` returns a StatusOr.
template <typename Body>
auto RunWithJpegDecoder(std::string_view stream, std::string_view tables, JpegWarnings warnings,
                        const Body& body) {
  return ConvertExceptionsToStatus(absl::StatusCode::kDataLoss, [&] {
    jpeg_error_mgr error_manager{};
    jpeg_decompress_struct decoder{};
    decoder.err = jpeg_std_error(&error_manager);
    error_manager.error_exit = ThrowJpegError;
    error_manager.emit_message =
        warnings == JpegWarnings::kReject ? ThrowOnAnyJpegWarning : ThrowOnJpegWarning;
    const absl::Cleanup destroy_decoder = [&] { jpeg_destroy_decompress(&decoder); };
    jpeg_create_decompress(&decoder);
    const auto read_header = [&](std::string_view bytes, bool is_image_required) {
      jpeg_mem_src(&decoder, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
      jpeg_read_header(&decoder, is_image_required ? TRUE : FALSE);
    };
    if (!tables.empty()) read_header(tables, /*is_image_required=*/false);
    read_header(stream, /*is_image_required=*/true);
    return body(decoder);
  });
}

// libjpeg also assumes YCbCr if the header has no evidence, as in Aperio's RGB streams.
bool IsYCbCrHeader(const jpeg_decompress_struct& decoder) {
  if (decoder.jpeg_color_space != JCS_YCbCr) return false;
  const jpeg_component_info& first = decoder.comp_info[0];
  const jpeg_component_info& second = decoder.comp_info[1];
  const bool is_subsampled =
      first.h_samp_factor != second.h_samp_factor || first.v_samp_factor != second.v_samp_factor;
  return first.component_id != 'R' &&
         (decoder.saw_JFIF_marker || decoder.saw_Adobe_marker || is_subsampled);
}

}  // namespace

bool HasYCbCrJpegHeader(std::string_view stream, std::string_view tables) {
  return RunWithJpegDecoder(stream, tables, JpegWarnings::kAllowHarmless,
                            [](const jpeg_decompress_struct& decoder) -> absl::StatusOr<bool> {
                              return IsYCbCrHeader(decoder);
                            })
      .value_or(false);
}

absl::StatusOr<cv::Mat> DecodeJpegStream(std::string_view stream, std::string_view tables,
                                         bool is_declared_rgb, int64_t max_pixels,
                                         JpegWarnings warnings) {
  return RunWithJpegDecoder(
      stream, tables, warnings, [&](jpeg_decompress_struct& decoder) -> absl::StatusOr<cv::Mat> {
        const cv::Size size(static_cast<int>(decoder.image_width),
                            static_cast<int>(decoder.image_height));
        if (int64_t{size.width} * size.height > max_pixels) {
          return absl::DataLossError(absl::StrCat("a JPEG stream must have at most ", max_pixels,
                                                  " pixels; got ", size.width, " x ", size.height));
        }
        if (decoder.num_components == 3 && is_declared_rgb && !IsYCbCrHeader(decoder))
          decoder.jpeg_color_space = JCS_RGB;
        jpeg_start_decompress(&decoder);
        cv::Mat pixels(size, CV_8UC(decoder.output_components));
        for (int row_index = 0; row_index < size.height; ++row_index) {
          JSAMPROW row = pixels.ptr(row_index);
          jpeg_read_scanlines(&decoder, &row, 1);
        }
        return pixels;
      });
}

}  // namespace slideaug
