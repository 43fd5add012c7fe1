#include "core/io/slides/dicom.h"

#include <memory>
#include <mutex>

extern "C" {
#include <dicom/dicom.h>
}

#include "core/io/images/jpeg.h"
#include "core/io/images/jpeg2000.h"

namespace slideaug {
namespace {

using DicomHandle = std::unique_ptr<DcmFilehandle, decltype(&dcm_filehandle_destroy)>;

DicomHandle OpenDicom(const Path& path) {
  // libdicom logs each error that its caller does not collect.
  static std::once_flag disable_logging_once;
  std::call_once(disable_logging_once, dcm_log_set_level, DCM_LOG_CRITICAL);
  return {dcm_filehandle_create_from_file(nullptr, path.c_str()), dcm_filehandle_destroy};
}

const DcmElement* FindElement(const DicomHandle& file, const char* keyword) {
  const DcmDataSet* metadata =
      file ? dcm_filehandle_get_metadata_subset(nullptr, file.get()) : nullptr;
  return metadata == nullptr ? nullptr
                             : dcm_dataset_contains(metadata, dcm_dict_tag_from_keyword(keyword));
}

std::string ReadString(const DicomHandle& file, const char* keyword) {
  const DcmElement* element = FindElement(file, keyword);
  const char* value = nullptr;
  return element != nullptr && dcm_element_get_value_string(nullptr, element, 0, &value) ? value
                                                                                         : "";
}

// Returns an empty string on failure. OpenSlide reports a corrupt frame when it reads it.
std::string ReadFirstFrame(const DicomHandle& file) {
  const std::unique_ptr<DcmFrame, decltype(&dcm_frame_destroy)> frame(
      dcm_filehandle_read_frame(nullptr, file.get(), 1), dcm_frame_destroy);
  if (!frame) return "";
  return {dcm_frame_get_value(frame.get()), dcm_frame_get_length(frame.get())};
}

}  // namespace

std::string ReadDicomSeriesUid(const Path& path) {
  return ReadString(OpenDicom(path), "SeriesInstanceUID");
}

std::optional<StoredLevel> ReadDicomLevel(const Path& path) {
  constexpr std::string_view kJpegBaselineSyntax = "1.2.840.10008.1.2.4.50";
  constexpr std::string_view kJpeg2000SyntaxPrefix = "1.2.840.10008.1.2.4.9";
  const DicomHandle file = OpenDicom(path);
  const DcmElement* width = FindElement(file, "TotalPixelMatrixColumns");
  StoredLevel level;
  if (width == nullptr || !dcm_element_get_value_integer(nullptr, width, 0, &level.width))
    return std::nullopt;
  const std::string_view syntax = dcm_filehandle_get_transfer_syntax_uid(file.get());
  const std::string photometric = ReadString(file, "PhotometricInterpretation");
  if (syntax == kJpegBaselineSyntax && photometric == "RGB")
    level.has_undeclared_ycbcr = HasYCbCrJpegHeader(ReadFirstFrame(file), /*tables=*/"");
  // Frames that are copied from an Aperio slide are YCbCr without the declared colour transform.
  if (syntax.starts_with(kJpeg2000SyntaxPrefix))
    level.has_undeclared_ycbcr = DecodesToYCbCr(ReadFirstFrame(file), photometric == "YBR_ICT");
  return level;
}

}  // namespace slideaug
