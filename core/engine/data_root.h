#pragma once

#include <string>

#include "core/base/files.h"
#include "core/base/status.h"

namespace slideaug {

// The only directory whose files a request may name. Thread-safe.
class DataRoot {
 public:
  static absl::StatusOr<DataRoot> Open(const Path& directory);

  // Rejects a `relative_path` that resolves outside the root, whether or not the file exists, and a
  // multi-file slide if any of its files does.
  absl::StatusOr<Path> ResolvePath(const std::string& relative_path) const;

  // Removes the root's absolute path from an error message, which the client must not learn.
  absl::Status RedactStatus(const absl::Status& status) const;

 private:
  bool ContainsPath(const Path& path) const;

  Path directory_;
};

}  // namespace slideaug
