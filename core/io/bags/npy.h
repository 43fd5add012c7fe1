#pragma once

#include "core/base/stored_array.h"

namespace slideaug {

absl::StatusOr<StoredArray> ParseNpy(const RandomAccessReader& file);
absl::Status WriteNpy(const StoredArray& array, const Path& path);

}  // namespace slideaug
