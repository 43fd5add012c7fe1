#pragma once

#include <cstdint>
#include <string>

#include "core/base/files.h"

namespace slideaug {

// The file system's attributes that change when a file is written or replaced. A reader takes the
// version before it opens the file, and validates it after each read. Errors do not include the
// path.
struct FileVersion {
  uint64_t device = 0;
  uint64_t inode = 0;
  int64_t size_bytes = 0;
  int64_t modification_time_ns = 0;
  // Unlike the modification time, this cannot be set back. It also changes with chmod and link.
  int64_t status_change_time_ns = 0;

  static absl::StatusOr<FileVersion> FromPath(const Path& path);
  static absl::StatusOr<FileVersion> FromDescriptor(int descriptor);

  // Fail with ABORTED if the file has been written, replaced or deleted since this version.
  absl::Status ValidateUnchanged(const Path& path) const;
  absl::Status ValidateUnchanged(int descriptor) const;
  absl::Status ValidateUnchanged(const absl::StatusOr<FileVersion>& current) const;

  // Joins all fields. Equal strings imply equal contents, so this can be the key of a cache.
  std::string ToString() const;
};

}  // namespace slideaug
