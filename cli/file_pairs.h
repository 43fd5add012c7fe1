#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/base/files.h"
#include "core/base/status.h"

namespace slideaug {

struct FilePair {
  Path input_path;
  Path output_path;
};

// Assigns an output path to each of `input_files`, which were listed from `input_path`. The files
// of a directory keep their relative paths under `output_path`. A single file keeps its name if
// `output_path` is a directory or has no extension. A nonexistent `output_path` with one of
// `file_extensions` is a file name.
absl::StatusOr<std::vector<FilePair>> AssignOutputPaths(
    const Path& input_path, const Path& output_path, std::vector<Path> input_files,
    std::span<const std::string_view> file_extensions);

}  // namespace slideaug
