#pragma once

#include <opencv2/core.hpp>
#include <string_view>

#include "absl/status/statusor.h"

// JPEG 2000 codestreams and JP2 files inside a container (TIFF or DICOM), through OpenJPEG.

namespace slideaug {

// Returns true if the decoded components are YCbCr. `is_declared_ycbcr` is the container's claim,
// which may describe the codestream's own colour transform instead; the decoder reverses that one.
// Returns false for an invalid header.
bool DecodesToYCbCr(std::string_view stream, bool is_declared_ycbcr);

// Returns the components at full resolution, with 8 or 16 bits each. Fails if the stream is corrupt
// or is larger than `max_size`.
absl::StatusOr<cv::Mat> DecodeJpeg2000Stream(std::string_view stream, cv::Size max_size);

}  // namespace slideaug
