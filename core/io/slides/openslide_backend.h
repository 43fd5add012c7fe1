#pragma once

#include <span>
#include <string>

#include "core/base/files.h"
#include "core/io/slides/backend.h"

namespace slideaug {

// Returns OpenSlide's name for the format of `file`, or an empty string if it has none.
std::string DetectOpenSlideVendor(const Path& file);

// `files` is the result of ListSlideDataFiles. Errors do not include the path. After one failed
// read, every later read fails.
absl::StatusOr<SlideBackend> OpenWithOpenSlide(std::span<const Path> files);

}  // namespace slideaug
