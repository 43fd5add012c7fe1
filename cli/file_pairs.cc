#include "cli/file_pairs.h"

#include <algorithm>

namespace slideaug {
namespace {

namespace fs = std::filesystem;

// Also true if the two paths are equal.
bool IsInsideDirectory(const Path& path, const Path& directory) {
  return *fs::weakly_canonical(path).lexically_relative(fs::weakly_canonical(directory)).begin() !=
         "..";
}

}  // namespace

absl::StatusOr<std::vector<FilePair>> AssignOutputPaths(
    const Path& input_path, const Path& output_path, std::vector<Path> input_files,
    std::span<const std::string_view> file_extensions) {
  std::vector<FilePair> pairs;
  if (fs::is_directory(input_path)) {
    if (!fs::is_directory(output_path) &&
        (fs::exists(output_path) ||
         std::ranges::contains(file_extensions, GetExtension(output_path)))) {
      return MakeInvalidArgumentError("--out must be a directory, because the input '",
                                      input_path.string(), "' is a directory; got the file name '",
                                      output_path.string(), "'");
    }
    // Excludes the outputs of an earlier run into a subdirectory of the input.
    if (IsInsideDirectory(output_path, input_path) && !IsInsideDirectory(input_path, output_path)) {
      std::erase_if(input_files,
                    [&](const Path& file) { return IsInsideDirectory(file, output_path); });
    }
    if (input_files.empty()) {
      return MakeInvalidArgumentError(input_path.string(),
                                      ": contains no input files outside the output directory '",
                                      output_path.string(), "'");
    }
    for (const Path& file : input_files)
      pairs.push_back({file, output_path / file.lexically_relative(input_path)});
  } else if (fs::is_directory(output_path) || !output_path.has_extension()) {
    pairs.push_back({input_path, output_path / input_path.filename()});
  } else {
    pairs.push_back({input_path, output_path});
  }
  return pairs;
}

}  // namespace slideaug
