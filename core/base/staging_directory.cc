#include "core/base/staging_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cerrno>
#include <ranges>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "core/base/file_version.h"
#include "core/base/random.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kNamePrefix = ".slideaug-";
constexpr std::string_view kNameSuffix = ".partial";
// Holds the lock and the name of its holder's host. It is a regular file because NFS does not
// propagate locks on directories.
constexpr std::string_view kLockFileName = "lock";

Path GetStagingPath(const Path& parent_directory, std::string_view name) {
  return parent_directory / absl::StrCat(kNamePrefix, name, kNameSuffix);
}

bool IsStagingPath(const Path& path) {
  const std::string name = path.filename();
  return name.starts_with(kNamePrefix) && name.ends_with(kNameSuffix);
}

std::string GetHostName() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

// Returns the entries that can be read.
std::vector<Path> ListEntries(const Path& directory) {
  std::vector<Path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error); !error && entry != std::default_sentinel;
       entry.increment(error))
    entries.push_back(entry->path());
  return entries;
}

// Returns whether only the lock file remained.
bool RemoveStagedFiles(const Path& directory) {
  bool was_empty = true;
  for (const Path& entry : ListEntries(directory)) {
    if (entry.filename() == kLockFileName) continue;
    was_empty = false;
    std::error_code ignored_error;
    fs::remove_all(entry, ignored_error);
  }
  return was_empty;
}

// The previous holder may have removed the lock file between the calls of open and flock.
bool IsLinkedAt(int descriptor, const Path& path) {
  const absl::StatusOr<FileVersion> open_file = FileVersion::FromDescriptor(descriptor);
  const absl::StatusOr<FileVersion> linked_file = FileVersion::FromPath(path);
  return open_file.ok() && linked_file.ok() && open_file->inode == linked_file->inode;
}

// Some cluster file systems confine locks to one host, so a directory of another host may be in use
// although its lock is available. The next run with the same output removes such a directory.
void RemoveIfAbandoned(const Path& directory) {
  const Path lock_path = directory / kLockFileName;
  if (ReadFile(lock_path).value_or("") != GetHostName()) return;
  // Renaming releases the name at once, however long the removal takes.
  const Path removed_path = GetStagingPath(directory.parent_path(), absl::StrCat(GenerateSeed()));
  const int descriptor = open(lock_path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return;
  const bool is_renamed = flock(descriptor, LOCK_EX | LOCK_NB) == 0 &&
                          IsLinkedAt(descriptor, lock_path) &&
                          rename(directory.c_str(), removed_path.c_str()) == 0;
  close(descriptor);
  std::error_code ignored_error;
  if (is_renamed) fs::remove_all(removed_path, ignored_error);
}

// Appends the directories that it creates to `created_directories`. The caller's next operation
// reports any failure.
void CreateDirectories(const Path& directory, std::vector<Path>& created_directories) {
  if (access(directory.c_str(), F_OK) == 0 || !directory.has_relative_path()) return;
  CreateDirectories(directory.parent_path(), created_directories);
  if (mkdir(directory.c_str(), 0777) == 0) created_directories.push_back(directory);
}

}  // namespace

StagingDirectory::StagingDirectory(Path path)
    : path_(std::move(path)), cleanup_([this] { Remove(); }) {}

absl::StatusOr<std::unique_ptr<StagingDirectory>> StagingDirectory::Lock(
    const Path& parent_directory, std::string_view name) {
  // Another process may be about to finish removing the directory or its parent.
  constexpr int kMaxAttemptCount = 5;
  constexpr absl::Duration kRetryDelay = absl::Milliseconds(5);
  std::error_code error;
  const Path path = fs::absolute(GetStagingPath(parent_directory, name), error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot be written");
  std::unique_ptr<StagingDirectory> directory(new StagingDirectory(path));
  absl::Status status = directory->TryLock();
  for (int attempt = 1; attempt < kMaxAttemptCount; ++attempt) {
    if (!absl::IsAborted(status) && !absl::IsNotFound(status)) break;
    absl::SleepFor(kRetryDelay);
    status = directory->TryLock();
  }
  ABSL_RETURN_IF_ERROR(status);
  RemoveStagedFiles(path);
  for (const Path& entry : ListEntries(path.parent_path())) {
    if (!IsStagingPath(entry) || entry.filename() == path.filename()) continue;
    // 0.3.0 left regular files with such names.
    if (unlink(entry.c_str()) != 0) RemoveIfAbandoned(entry);
  }
  return directory;
}

absl::StatusOr<std::unique_ptr<StagingDirectory>> StagingDirectory::Create(
    const Path& parent_directory) {
  return Lock(parent_directory, absl::StrCat(GenerateSeed()));
}

bool StagingDirectory::ContainsFile(const Path& path) {
  return IsStagingPath(path.parent_path().parent_path());
}

absl::Status StagingDirectory::TryLock() {
  const auto make_locked_error = [] {
    return absl::AbortedError(
        "another run is writing this output; wait until it ends, or choose another --out");
  };
  const auto deferral = ExitCleanup::DeferCleanups();
  CreateDirectories(path_.parent_path(), created_directories_);
  if (mkdir(path_.c_str(), 0777) != 0 && errno != EEXIST)
    return absl::ErrnoToStatus(errno, "cannot be written");
  const Path lock_path = path_ / kLockFileName;
  const int descriptor = open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) {
    const absl::Status status = absl::ErrnoToStatus(errno, "cannot create " + lock_path.string());
    rmdir(path_.c_str());
    return status;
  }
  // Any other error means that the file system has no locks, as some Lustre mounts do not.
  if ((flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
      !IsLinkedAt(descriptor, lock_path)) {
    close(descriptor);
    return make_locked_error();
  }
  lock_descriptor_ = descriptor;
  const std::string host_name = GetHostName();
  if (ftruncate(descriptor, 0) != 0 || write(descriptor, host_name.data(), host_name.size()) < 0)
    return absl::ErrnoToStatus(errno, "cannot be written");
  return absl::OkStatus();
}

void StagingDirectory::Remove() {
  if (lock_descriptor_ >= 0) {
    // After a signal, other threads create files until their subdirectories are gone.
    constexpr int kMaxPassCount = 100;
    for (int pass = 0; pass < kMaxPassCount && !RemoveStagedFiles(path_); ++pass) continue;
    unlink((path_ / kLockFileName).c_str());
    close(lock_descriptor_);  // NFS keeps an entry for an unlinked file while it is open.
    rmdir(path_.c_str());
  }
  for (const Path& directory : created_directories_ | std::views::reverse) rmdir(directory.c_str());
}

}  // namespace slideaug
