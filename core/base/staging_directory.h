#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "core/base/exit_cleanup.h"
#include "core/base/files.h"

namespace slideaug {

// A hidden directory, `.slideaug-NAME.partial`, for files that are still being written. One process
// at a time holds its lock. It is removed on destruction and on a terminating signal, together with
// any parent directories that were created for it and are still empty.
class StagingDirectory {
 public:
  // Fails with ABORTED if another process or object holds the directory `name`. Also removes the
  // staging directories that killed processes left in `parent_directory`.
  static absl::StatusOr<std::unique_ptr<StagingDirectory>> Lock(const Path& parent_directory,
                                                                std::string_view name);
  // Like Lock, with a unique name.
  static absl::StatusOr<std::unique_ptr<StagingDirectory>> Create(const Path& parent_directory);

  // Returns whether `path` is in an immediate subdirectory of a staging directory.
  static bool ContainsFile(const Path& path);

  // Absolute. The entry `lock` is reserved.
  const Path& path() const { return path_; }

 private:
  explicit StagingDirectory(Path path);

  // Fails with ABORTED if the lock is held, and with NOT_FOUND if the directory was just removed.
  absl::Status TryLock();
  void Remove();

  Path path_;
  std::vector<Path> created_directories_;  // Parents precede their children.
  int lock_descriptor_ = -1;
  ExitCleanup cleanup_;  // Last, so that it is destroyed while the other members are valid.
};

}  // namespace slideaug
