#pragma once

#include <vector>

#include "core/transforms/pixels/pixel_span.h"

namespace slideaug {

// Temporary pixels with unspecified contents. Each thread reuses their memory, because the page
// faults of a new allocation cost more than most views.
class ScratchImage {
 public:
  explicit ScratchImage(ImageSize size) : size_(size) {}
  ~ScratchImage();
  ScratchImage(const ScratchImage&) = delete;
  ScratchImage& operator=(const ScratchImage&) = delete;

  // The first call acquires the memory.
  PixelSpan GetPixels();

 private:
  ImageSize size_;
  std::vector<uint8_t> storage_;
};

}  // namespace slideaug
