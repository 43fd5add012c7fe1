#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "core/api/encoder_table.h"
#include "core/base/files.h"
#include "core/base/stored_array.h"

namespace slideaug {

// Returns `path` if it is a readable file, or the first of `file_names` in it if it is a directory.
absl::StatusOr<Path> FindWeightFile(
    const Path& path, std::span<const std::string_view> file_names = kWeightFileNames);

// Opens the arrays of a .safetensors file or a file from torch.save, without reading their
// elements. Propagates the JSON parser's exceptions.
absl::StatusOr<std::map<std::string, StoredArray>> OpenWeightArrays(const Path& path);

}  // namespace slideaug
