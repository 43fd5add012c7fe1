#include "core/transforms/pixels/scratch_image.h"

#include <array>
#include <memory>

namespace slideaug {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kMaxRetainedByteCount = 4 << 20;

// A view uses at most three images at a time. An empty element is a free slot.
thread_local std::array<std::vector<uint8_t>, 3> retained_buffers;

}  // namespace

ScratchImage::~ScratchImage() {
  if (storage_.size() > kMaxRetainedByteCount) return;
  for (std::vector<uint8_t>& buffer : retained_buffers) {
    if (buffer.empty()) buffer.swap(storage_);
  }
}

PixelSpan ScratchImage::GetPixels() {
  for (std::vector<uint8_t>& buffer : retained_buffers) {
    if (storage_.empty()) storage_.swap(buffer);
  }
  const size_t byte_count = 3 * size_.pixels();
  size_t capacity = byte_count + kAlignment;
  if (storage_.size() < capacity) storage_ = std::vector<uint8_t>(capacity);
  void* data = storage_.data();
  return {static_cast<uint8_t*>(std::align(kAlignment, byte_count, data, capacity)), size_};
}

}  // namespace slideaug
