#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace slideaug {

using Path = std::filesystem::path;

// Suffix of the thumbnail that `slideaug tiles` writes next to a slide's tiles. Listings ignore
// these files, so that they are not mistaken for tiles.
inline constexpr std::string_view kThumbnailSuffix = ".thumbnail.jpg";

// Returns the extension in lower case, including the dot.
std::string GetExtension(const Path& path);

// Fails unless `path` is a readable regular file.
absl::Status ValidateReadableFile(const Path& path);

// Reads at most `max_bytes` bytes starting at `offset`. Fails if the file changes meanwhile.
absl::StatusOr<std::string> ReadFile(const Path& path, int64_t offset = 0,
                                     int64_t max_bytes = INT64_MAX);

// Writes the concatenation of `parts`. Not atomic.
absl::Status WriteFile(const Path& path, std::initializer_list<std::string_view> parts);

// Flushes the file to storage. Without this, a power failure after a rename could leave it empty.
absl::Status SyncFile(const Path& path);

// Calls `write_file` with a temporary path in a StagingDirectory, then renames that file to `path`.
// A failure leaves `path` unchanged. Creates missing parent directories. Errors include `path`.
// It replaces any existing file, so commands call it only through an OutputWriter.
absl::Status WriteAtomically(const Path& path,
                             absl::FunctionRef<absl::Status(const Path&)> write_file);

struct SkippedFile {
  Path path;
  std::string reason;
};

struct FileListing {
  std::vector<Path> paths;  // Sorted.
  std::vector<SkippedFile> skipped_files;

  // Returns one line of text per reason, or an empty string if no file was skipped.
  std::string DescribeSkippedFiles() const;
};

// Recursively lists the files under `path` that have one of `extensions`, and reports all others as
// skipped. Ignores hidden files and directories, and fails if no file matches. If `path` is not a
// directory, it is the only file.
absl::StatusOr<FileListing> ListDirectory(const Path& path,
                                          std::span<const std::string_view> extensions);

// Returns the `paths` of ListDirectory.
absl::StatusOr<std::vector<Path>> ListFiles(const Path& path,
                                            std::span<const std::string_view> extensions);

}  // namespace slideaug
