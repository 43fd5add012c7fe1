#include "core/base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "core/base/random_access_reader.h"
#include "core/base/staging_directory.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

// Propagates std::filesystem's exceptions.
absl::Status WriteAndRename(const Path& path,
                            absl::FunctionRef<absl::Status(const Path&)> write_file) {
  if (StagingDirectory::ContainsFile(path)) {
    // The owner of that directory syncs the file, and removes it after a failure.
    const Path temporary_path = path.parent_path() / ".partial";
    ABSL_RETURN_IF_ERROR(write_file(temporary_path));
    fs::rename(temporary_path, path);
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const auto staging_directory, StagingDirectory::Create(path.parent_path()));
  const Path temporary_path = staging_directory->path() / "file";
  ABSL_RETURN_IF_ERROR(write_file(temporary_path));
  ABSL_RETURN_IF_ERROR(SyncFile(temporary_path));
  fs::rename(temporary_path, path);
  return absl::OkStatus();
}

// Propagates std::filesystem's exceptions.
absl::StatusOr<std::vector<Path>> FindVisibleFiles(const Path& path) {
  if (!fs::exists(path)) return absl::NotFoundError("no such file or directory");
  if (!fs::is_directory(path)) return std::vector{path};
  std::vector<Path> files;
  for (fs::recursive_directory_iterator entry(path,
                                              fs::directory_options::follow_directory_symlink);
       entry != std::default_sentinel; ++entry) {
    if (const std::string name = entry->path().filename();
        name.starts_with('.') || name.ends_with(kThumbnailSuffix)) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

std::string GetExtension(const Path& path) {
  return absl::AsciiStrToLower(path.extension().string());
}

absl::Status ValidateReadableFile(const Path& path) {
  if (access(path.c_str(), R_OK) != 0) return absl::ErrnoToStatus(errno, "cannot be read");
  std::error_code ignored_error;
  return fs::is_regular_file(path, ignored_error)
             ? absl::OkStatus()
             : MakeInvalidArgumentError("is not a regular file");
}

absl::StatusOr<std::string> ReadFile(const Path& path, int64_t offset, int64_t max_bytes) {
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader file, RandomAccessReader::FromFile(path));
  return file.Read(offset, std::clamp<int64_t>(file.size() - offset, 0, max_bytes));
}

absl::Status WriteFile(const Path& path, std::initializer_list<std::string_view> parts) {
  std::ofstream file(path, std::ios::binary);
  for (const std::string_view part : parts) file << part;
  file.close();
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot be written");
}

absl::Status SyncFile(const Path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot be written");
  const absl::Cleanup close_file = [&] { close(descriptor); };
  return fdatasync(descriptor) == 0 ? absl::OkStatus()
                                    : absl::ErrnoToStatus(errno, "cannot be written");
}

absl::Status WriteAtomically(const Path& path,
                             absl::FunctionRef<absl::Status(const Path&)> write_file) {
  return AnnotateStatus(
      path.string(), ConvertExceptionsToStatus(absl::StatusCode::kFailedPrecondition,
                                               [&] { return WriteAndRename(path, write_file); }));
}

std::string FileListing::DescribeSkippedFiles() const {
  constexpr size_t kMaxReportedPathCount = 20;
  std::map<std::string_view, std::vector<std::string_view>> paths_by_reason;
  for (const SkippedFile& file : skipped_files)
    paths_by_reason[file.reason].push_back(file.path.native());
  std::string text;
  for (auto& [reason, skipped_paths] : paths_by_reason) {
    const size_t count = skipped_paths.size();
    skipped_paths.resize(std::min(count, kMaxReportedPathCount));
    absl::StrAppend(&text, "skipped ", count, count == 1 ? " file (" : " files (", reason,
                    "): ", absl::StrJoin(skipped_paths, ", "));
    if (count > skipped_paths.size())
      absl::StrAppend(&text, " and ", count - skipped_paths.size(), " more");
    text += '\n';
  }
  return text;
}

absl::StatusOr<FileListing> ListDirectory(const Path& path,
                                          std::span<const std::string_view> extensions) {
  const auto find_files = [&] { return FindVisibleFiles(path); };
  ABSL_ASSIGN_OR_RETURN(
      std::vector<Path> files,
      AnnotateStatus(path.string(),
                     ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, find_files)));
  const std::string extension_list = absl::StrJoin(extensions, ", ");
  FileListing listing;
  for (Path& file : files) {
    if (file == path || std::ranges::contains(extensions, GetExtension(file))) {
      listing.paths.push_back(std::move(file));
    } else {
      listing.skipped_files.push_back(
          {std::move(file), "the extension is not one of " + extension_list});
    }
  }
  if (!listing.paths.empty()) return listing;
  return absl::NotFoundError(
      absl::StrCat(path.string(), ": directory contains no ", extension_list, " files"));
}

absl::StatusOr<std::vector<Path>> ListFiles(const Path& path,
                                            std::span<const std::string_view> extensions) {
  ABSL_ASSIGN_OR_RETURN(FileListing listing, ListDirectory(path, extensions));
  return std::move(listing.paths);
}

}  // namespace slideaug
