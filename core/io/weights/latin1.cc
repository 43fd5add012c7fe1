#include "core/io/weights/latin1.h"

#include <algorithm>

namespace slideaug {
namespace {

constexpr int64_t kBlockBytes = 16 << 10;

// Converts the first kBlockBytes of its input. The input has one extra byte, which may complete a
// two-byte character.
using BlockConverter = std::string (*)(std::string_view);

std::string EncodeUtf8Block(std::string_view bytes) {
  bytes = bytes.substr(0, kBlockBytes);
  std::string text(2 * bytes.size(), '\0');
  size_t output_size = 0;
  for (const unsigned char byte : bytes) {
    text[output_size] = static_cast<char>(0xC0 | byte >> 6);
    output_size += byte >> 7;
    text[output_size++] = static_cast<char>(byte & ~(byte >> 1 & 0x40));
  }
  return text.erase(output_size);
}

std::string DecodeUtf8Block(std::string_view text) {
  std::string bytes(std::min<size_t>(text.size(), kBlockBytes), '\0');
  size_t output_size = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    const auto lead_byte = static_cast<unsigned char>(text[i]);
    const char next_byte = text[std::min(i + 1, text.size() - 1)];
    bytes[output_size] =
        static_cast<char>(lead_byte < 0x80 ? lead_byte : lead_byte << 6 | (next_byte & 0x3F));
    output_size += lead_byte >> 6 == 2 ? 0 : 1;
  }
  return bytes.erase(output_size);
}

absl::StatusOr<RandomAccessReader> CreateConvertingReader(const RandomAccessReader& source,
                                                          BlockConverter convert_block) {
  const auto read_converted_block = [=](int64_t block_index) -> absl::StatusOr<std::string> {
    const int64_t offset = block_index * kBlockBytes;
    ABSL_ASSIGN_OR_RETURN(const std::string input,
                          source.Read(offset, std::min(kBlockBytes + 1, source.size() - offset)));
    return convert_block(input);
  };
  std::vector<int64_t> block_offsets = {0};  // Offset of each block in the converted output.
  for (int64_t block_index = 0; block_index * kBlockBytes < source.size(); ++block_index) {
    ABSL_ASSIGN_OR_RETURN(const std::string block, read_converted_block(block_index));
    block_offsets.push_back(block_offsets.back() + std::ssize(block));
  }
  return RandomAccessReader(
      block_offsets.back(),
      [read_converted_block, block_offsets](int64_t offset,
                                            std::span<char> output) -> absl::Status {
        for (int64_t block_index =
                 std::ranges::upper_bound(block_offsets, offset) - block_offsets.begin() - 1;
             !output.empty(); offset = block_offsets[++block_index]) {
          ABSL_ASSIGN_OR_RETURN(const std::string block, read_converted_block(block_index));
          if (std::ssize(block) != block_offsets[block_index + 1] - block_offsets[block_index])
            return absl::AbortedError("the file changed while it was read");
          output = output.subspan(
              block.copy(output.data(), output.size(), offset - block_offsets[block_index]));
        }
        return absl::OkStatus();
      });
}

}  // namespace

absl::StatusOr<RandomAccessReader> ConvertLatin1ToUtf8(const RandomAccessReader& latin1) {
  return CreateConvertingReader(latin1, EncodeUtf8Block);
}
absl::StatusOr<RandomAccessReader> ConvertUtf8ToLatin1(const RandomAccessReader& utf8) {
  return CreateConvertingReader(utf8, DecodeUtf8Block);
}

}  // namespace slideaug
