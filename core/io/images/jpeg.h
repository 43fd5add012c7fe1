#pragma once

#include <opencv2/core.hpp>
#include <string_view>

#include "absl/status/statusor.h"

// JPEG streams, through libjpeg. A container (TIFF or DICOM) declares a colour space, and may store
// the `tables` separately; otherwise they are empty.

namespace slideaug {

// Returns true if the stream's own header shows that its samples are YCbCr. Bio-Formats and QuPath
// write such streams into containers that declare RGB. Returns false for an invalid header.
bool HasYCbCrJpegHeader(std::string_view stream, std::string_view tables);

enum class JpegWarnings : uint8_t {
  kAllowHarmless,  // Such as extraneous bytes before a marker, which some encoders write.
  kReject,         // As OpenSlide does.
};

// Returns RGB for a stream of three components, and otherwise the stored components. Fails if the
// stream is corrupt or has more than `max_pixels`.
absl::StatusOr<cv::Mat> DecodeJpegStream(std::string_view stream, std::string_view tables,
                                         bool is_declared_rgb, int64_t max_pixels,
                                         JpegWarnings warnings = JpegWarnings::kAllowHarmless);

}  // namespace slideaug
