#include "core/io/images/image_header.h"

#include <cstdint>

namespace slideaug {
namespace {

// Bytes past the end read as zero, so a truncated header gives an invalid size.
int ReadBigEndian(std::string_view bytes, size_t offset, int byte_count) {
  uint32_t value = 0;
  for (int i = 0; i < byte_count; ++i)
    value = value << 8 | (offset + i < bytes.size() ? static_cast<uint8_t>(bytes[offset + i]) : 0);
  return static_cast<int>(value);
}

}  // namespace

ImageSize ParseJpegSize(std::string_view bytes) {
  if (!bytes.starts_with("\xFF\xD8")) return {};
  for (size_t offset = 2; ReadBigEndian(bytes, offset, 1) == 0xFF;) {
    const int marker = ReadBigEndian(bytes, offset + 1, 1);
    const bool is_start_of_frame =
        marker >> 4 == 0xC && marker != 0xC4 && marker != 0xC8 && marker != 0xCC;
    if (is_start_of_frame)
      return {ReadBigEndian(bytes, offset + 7, 2), ReadBigEndian(bytes, offset + 5, 2)};
    // These markers have no length field or must follow the frame header, so the file is malformed.
    if (marker < 0xC0 || (marker >= 0xD0 && marker <= 0xDA)) return {};
    offset += marker == 0xFF ? 1 : 2 + ReadBigEndian(bytes, offset + 2, 2);
  }
  return {};
}

ImageSize ParsePngSize(std::string_view bytes) {
  if (!bytes.starts_with("\x89PNG")) return {};
  return {ReadBigEndian(bytes, 16, 4), ReadBigEndian(bytes, 20, 4)};
}

}  // namespace slideaug
