#include "core/base/output_writer.h"

#include <fcntl.h>
#include <sys/xattr.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/str_replace.h"
#include "core/base/digest.h"
#include "core/base/file_version.h"
#include "core/base/staging_directory.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

// An extended attribute is invisible to loaders, and needs no support from the file's format.
constexpr const char* kRecordAttribute = "user.slideaug.origin";

// Covers the size and the time, because a program that rewrites a file in place keeps its extended
// attributes.
absl::StatusOr<std::string> ComputeRecord(const Path& path, const std::string& command_digest) {
  ABSL_ASSIGN_OR_RETURN(const FileVersion version, FileVersion::FromPath(path));
  return ComputeDigest(command_digest, version.size_bytes, version.modification_time_ns);
}

bool HaveEqualContents(const Path& first_path, const Path& second_path) {
  if (fs::file_size(first_path) != fs::file_size(second_path)) return false;
  const absl::StatusOr<std::string> digest = ComputeFileDigest(first_path);
  return digest.ok() && digest == ComputeFileDigest(second_path);
}

absl::Status MakeExistingFileError(const Path& path) {
  return absl::AlreadyExistsError(
      path.string() +
      ": the file exists, and was not written by this command with these inputs and settings; "
      "pass --overwrite to replace it, or choose another --out");
}

struct StagedFile {
  Path temporary_path;
  Path path;
  // If false, a file that another program has created since the check is not replaced.
  bool may_replace = false;
};

// Propagates std::filesystem's exceptions.
absl::Status CommitFile(const StagedFile& file, const std::string& command_digest) {
  const char* temporary_path = file.temporary_path.c_str();
  ABSL_RETURN_IF_ERROR(SyncFile(file.temporary_path));
  if (!command_digest.empty()) {
    ABSL_ASSIGN_OR_RETURN(const std::string record,
                          ComputeRecord(file.temporary_path, command_digest));
    // Without extended attributes, the file's metadata or contents must identify it.
    setxattr(temporary_path, kRecordAttribute, record.data(), record.size(), 0);
  }
  if (file.path.has_parent_path()) fs::create_directories(file.path.parent_path());
  if (!file.may_replace) {
    if (renameat2(AT_FDCWD, temporary_path, AT_FDCWD, file.path.c_str(), RENAME_NOREPLACE) == 0)
      return absl::OkStatus();
    // NFS does not support the flag, and continues below.
    if (errno == EEXIST) return MakeExistingFileError(file.path);
  }
  if (rename(temporary_path, file.path.c_str()) == 0) return absl::OkStatus();
  if (errno != EXDEV) return absl::ErrnoToStatus(errno, "cannot be written");
  // A subdirectory of the output is on another file system.
  ABSL_ASSIGN_OR_RETURN(const auto directory, StagingDirectory::Create(file.path.parent_path()));
  const StagedFile copy{directory->path() / "file", file.path, file.may_replace};
  fs::copy_file(file.temporary_path, copy.temporary_path);
  return CommitFile(copy, command_digest);
}

}  // namespace

struct OutputWriter::State {
  static absl::StatusOr<std::shared_ptr<State>> Create(const Path& directory,
                                                       std::string_view lock_name,
                                                       const OutputOptions& options) {
    auto state = std::make_shared<State>();
    ABSL_ASSIGN_OR_RETURN(state->staging_directory, StagingDirectory::Lock(directory, lock_name));
    state->overwrite = options.overwrite;
    for (const Path& path : options.input_paths) {
      if (const absl::StatusOr<FileVersion> version = FileVersion::FromPath(path); version.ok())
        state->input_files.emplace(version->device, version->inode);
    }
    return state;
  }

  // Returns an empty directory that no other thread uses until it is released. Directories are
  // reused, because creating one costs as much as writing a small file.
  absl::StatusOr<Path> AcquireDirectory() {
    const std::scoped_lock lock(mutex);
    if (!idle_directories.empty()) {
      Path directory = std::move(idle_directories.back());
      idle_directories.pop_back();
      return directory;
    }
    Path directory = staging_directory->path() / absl::StrCat(directory_count++);
    const auto deferral = ExitCleanup::DeferCleanups();
    std::error_code error;
    fs::create_directory(directory, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot be written");
    return directory;
  }

  void ReleaseDirectory(const Path& directory, bool is_empty) {
    if (!is_empty) {
      std::error_code ignored_error;
      fs::remove_all(directory, ignored_error);
      return;
    }
    const std::scoped_lock lock(mutex);
    idle_directories.push_back(directory);
  }

  std::unique_ptr<StagingDirectory> staging_directory;
  bool overwrite = false;
  std::set<std::pair<uint64_t, uint64_t>> input_files;  // Devices and inodes.

  std::mutex mutex;  // Guards the members below.
  std::vector<Path> idle_directories;
  int64_t directory_count = 0;
};

absl::StatusOr<OutputWriter> OutputWriter::LockFile(const Path& path,
                                                    const OutputOptions& options) {
  const std::string lock_name = ComputeDigest(path.filename().string()).substr(0, 16);
  ABSL_ASSIGN_OR_RETURN(
      std::shared_ptr<State> state,
      AnnotateStatus(path.string(), State::Create(path.parent_path(), lock_name, options)));
  return OutputWriter(std::move(state));
}

absl::StatusOr<OutputWriter> OutputWriter::LockDirectory(const Path& directory,
                                                         const OutputOptions& options) {
  ABSL_ASSIGN_OR_RETURN(
      std::shared_ptr<State> state,
      AnnotateStatus(directory.string(), State::Create(directory, "directory", options)));
  return OutputWriter(std::move(state));
}

bool OutputWriter::HasRecord(const Path& path, const std::string& command_digest) {
  std::array<char, 64> record{};
  const ssize_t size_bytes = getxattr(path.c_str(), kRecordAttribute, record.data(), record.size());
  return size_bytes > 0 && !command_digest.empty() &&
         ComputeRecord(path, command_digest).value_or("") ==
             std::string_view(record.data(), size_bytes);
}

absl::Status OutputWriter::ValidateReplaceable(const Path& path, const OutputOrigin& origin) const {
  std::error_code ignored_error;  // Writing reports an inaccessible path.
  if (!fs::exists(fs::symlink_status(path, ignored_error))) return absl::OkStatus();
  // This fails for a dangling symbolic link, which only --overwrite replaces.
  const absl::StatusOr<FileVersion> version = FileVersion::FromPath(path);
  if (version.ok() && state_->input_files.contains({version->device, version->inode}))
    return MakeInvalidArgumentError("--out would overwrite the input '", path.string(), "'");
  if (version.ok() && !fs::is_regular_file(path, ignored_error)) {
    return MakeInvalidArgumentError(path.string(),
                                    ": exists and is not a regular file; choose another --out");
  }
  const bool is_replaceable = state_->overwrite || HasRecord(path, origin.command_digest) ||
                              (origin.has_matching_metadata && origin.has_matching_metadata(path));
  return is_replaceable ? absl::OkStatus() : MakeExistingFileError(path);
}

absl::Status OutputWriter::Write(const Path& path, const OutputOrigin& origin,
                                 absl::FunctionRef<absl::Status(const Path&)> write_file) const {
  ABSL_ASSIGN_OR_RETURN(const Path directory,
                        AnnotateStatus(path.string(), state_->AcquireDirectory()));
  const Path temporary_path = directory / path.filename();
  const auto write_and_commit = [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(write_file(temporary_path));
    std::vector<StagedFile> files;
    for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
      if (entry.path() != temporary_path)
        files.push_back({entry.path(), path.parent_path() / entry.path().filename()});
    }
    files.push_back({temporary_path, path});  // Last, so that it never lacks its sidecar files.
    std::vector<StagedFile> changed_files;
    for (StagedFile& file : files) {
      file.may_replace = fs::exists(fs::symlink_status(file.path));
      const absl::Status status = ValidateReplaceable(file.path, origin);
      if (absl::IsAlreadyExists(status) && fs::exists(file.path) &&
          HaveEqualContents(file.temporary_path, file.path)) {
        fs::remove(file.temporary_path);
        continue;
      }
      ABSL_RETURN_IF_ERROR(status);
      changed_files.push_back(file);
    }
    for (const StagedFile& file : changed_files)
      ABSL_RETURN_IF_ERROR(CommitFile(file, origin.command_digest));
    return absl::OkStatus();
  };
  absl::Status status =
      ConvertExceptionsToStatus(absl::StatusCode::kFailedPrecondition, write_and_commit);
  state_->ReleaseDirectory(directory, /*is_empty=*/status.ok());
  if (status.ok()) return status;
  const std::string message = absl::StrReplaceAll(
      status.message(), {{(directory / "").string(), (path.parent_path() / "").string()}});
  const absl::Status rewritten_status(status.code(), message);
  return message.contains(path.string()) ? rewritten_status
                                         : AnnotateStatus(path.string(), rewritten_status);
}

}  // namespace slideaug
