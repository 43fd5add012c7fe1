#pragma once

#include <array>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/base/files.h"
#include "core/base/rgb_image.h"

namespace slideaug {

inline constexpr std::array<std::string_view, 7> kImageExtensions = {
    ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp"};

inline constexpr int64_t kMaxImagePixels = 250'000'000;

// Converts any bit depth and colour model to 8-bit RGB, applies the EXIF orientation and composites
// transparency on white.
absl::StatusOr<RgbImage> DecodeImage(std::string_view bytes);

// `extension`, such as ".png", selects the format.
absl::StatusOr<std::string> EncodeImage(const RgbImage& image, const std::string& extension);

// Errors include the path. WriteImage is atomic.
absl::StatusOr<RgbImage> ReadImage(const Path& path);
absl::Status WriteImage(const RgbImage& image, const Path& path);

// Fails unless the extension of `path` is in kImageExtensions.
absl::Status ValidateImageExtension(const Path& path);

}  // namespace slideaug
