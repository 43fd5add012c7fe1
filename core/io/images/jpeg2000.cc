#include "core/io/images/jpeg2000.h"

#include <openjpeg.h>

#include <algorithm>
#include <memory>
#include <opencv2/imgproc.hpp>
#include <span>
#include <vector>

#include "absl/strings/ascii.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

// Owns OpenJPEG's objects for one stream in memory. They refer to it, so it is not movable.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : bytes_(bytes) {
    opj_stream_set_user_data(stream_.get(), this, nullptr);
    opj_stream_set_user_data_length(stream_.get(), bytes.size());
    opj_stream_set_read_function(stream_.get(), ReadBytes);
    opj_stream_set_skip_function(stream_.get(), SkipBytes);
    opj_stream_set_seek_function(stream_.get(), SeekToOffset);
    opj_set_error_handler(codec_.get(), RecordError, this);
  }
  Decoder(Decoder&&) = delete;

  absl::Status ReadHeader() {
    opj_dparameters_t parameters;
    opj_set_default_decoder_parameters(&parameters);
    return ToStatus(opj_setup_decoder(codec_.get(), &parameters) &&
                    opj_read_header(stream_.get(), codec_.get(), std::out_ptr(image_)));
  }

  // The methods below require a successful ReadHeader.
  absl::Status DecodePixels() {
    return ToStatus(opj_decode(codec_.get(), stream_.get(), image_.get()));
  }

  const opj_image_t& image() const { return *image_; }

  bool HasColourTransform() const {
    opj_codestream_info_v2_t* info = opj_get_cstr_info(codec_.get());
    const bool has_transform = info != nullptr && info->m_default_tile_info.mct != 0;
    opj_destroy_cstr_info(&info);
    return has_transform;
  }

 private:
  static OPJ_SIZE_T ReadBytes(void* buffer, OPJ_SIZE_T max_bytes, void* user_data) {
    Decoder& self = *static_cast<Decoder*>(user_data);
    const size_t byte_count = self.bytes_.copy(static_cast<char*>(buffer), max_bytes, self.offset_);
    self.offset_ += byte_count;
    return byte_count > 0 ? byte_count : static_cast<OPJ_SIZE_T>(-1);
  }

  static OPJ_BOOL SeekToOffset(OPJ_OFF_T offset, void* user_data) {
    Decoder& self = *static_cast<Decoder*>(user_data);
    if (offset < 0 || offset > std::ssize(self.bytes_)) return OPJ_FALSE;
    self.offset_ = offset;
    return OPJ_TRUE;
  }

  static OPJ_OFF_T SkipBytes(OPJ_OFF_T byte_count, void* user_data) {
    const auto offset = static_cast<OPJ_OFF_T>(static_cast<Decoder*>(user_data)->offset_);
    return SeekToOffset(offset + byte_count, user_data) ? byte_count : -1;
  }

  static void RecordError(const char* message, void* user_data) {
    std::string& first_error = static_cast<Decoder*>(user_data)->first_error_;
    if (first_error.empty()) first_error = absl::StripTrailingAsciiWhitespace(message);
  }

  // OpenJPEG reports some errors, such as a failed colour transform, only to the handler.
  absl::Status ToStatus(bool is_successful) const {
    if (is_successful && first_error_.empty()) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat("invalid JPEG 2000 data: ", first_error_));
  }

  std::string_view bytes_;
  size_t offset_ = 0;
  std::string first_error_;
  std::unique_ptr<opj_stream_t, decltype(&opj_stream_destroy)> stream_{
      opj_stream_create(std::max<size_t>(bytes_.size(), 1), /*p_is_input=*/OPJ_TRUE),
      opj_stream_destroy};
  std::unique_ptr<opj_codec_t, decltype(&opj_destroy_codec)> codec_{
      opj_create_decompress(bytes_.starts_with("\xFF\x4F") ? OPJ_CODEC_J2K : OPJ_CODEC_JP2),
      opj_destroy_codec};
  std::unique_ptr<opj_image_t, decltype(&opj_image_destroy)> image_{nullptr, opj_image_destroy};
};

}  // namespace

bool DecodesToYCbCr(std::string_view stream, bool is_declared_ycbcr) {
  Decoder decoder(stream);
  if (!decoder.ReadHeader().ok() || decoder.image().numcomps != 3) return false;
  const opj_image_t& image = decoder.image();
  const bool is_subsampled =
      image.comps[0].dx != image.comps[1].dx || image.comps[0].dy != image.comps[1].dy;
  return is_subsampled || (is_declared_ycbcr && !decoder.HasColourTransform());
}

absl::StatusOr<cv::Mat> DecodeJpeg2000Stream(std::string_view stream, cv::Size max_size) {
  constexpr int kMaxComponentCount = 4;
  Decoder decoder(stream);
  ABSL_RETURN_IF_ERROR(decoder.ReadHeader());
  const opj_image_t& image = decoder.image();
  const uint32_t width = image.x1 - image.x0;
  const uint32_t height = image.y1 - image.y0;
  if (std::cmp_greater(width, max_size.width) || std::cmp_greater(height, max_size.height) ||
      image.numcomps > kMaxComponentCount) {
    return absl::DataLossError(absl::StrCat("a JPEG 2000 stream must have at most ", max_size.width,
                                            " x ", max_size.height, " pixels and ",
                                            kMaxComponentCount, " components; got ", width, " x ",
                                            height, " and ", image.numcomps));
  }
  ABSL_RETURN_IF_ERROR(decoder.DecodePixels());
  const cv::Size size(static_cast<int>(width), static_cast<int>(height));
  std::vector<cv::Mat> planes;
  for (const opj_image_comp_t& component : std::span(image.comps, image.numcomps)) {
    if (component.data == nullptr || component.sgnd != 0 || component.prec > 16 ||
        component.prec != image.comps[0].prec) {
      return absl::DataLossError(
          "JPEG 2000 components must be unsigned, with one precision of at most 16 bits");
    }
    cv::Mat& plane = planes.emplace_back();
    cv::Mat(static_cast<int>(component.h), static_cast<int>(component.w), CV_32S, component.data)
        .convertTo(plane, component.prec > 8 ? CV_16U : CV_8U);
    if (plane.size() != size) cv::resize(plane, plane, size, 0, 0, cv::INTER_NEAREST);
  }
  cv::Mat pixels;
  cv::merge(planes, pixels);
  return pixels;
}

}  // namespace slideaug
