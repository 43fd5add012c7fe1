#include "core/base/file_version.h"

#include <sys/stat.h>

#include <cerrno>

#include "absl/strings/str_cat.h"

namespace slideaug {
namespace {

int64_t ToNanoseconds(const timespec& time) {
  // Unsigned, because a time after the year 2262 wraps.
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

FileVersion ToFileVersion(const struct stat& attributes) {
  return {.device = attributes.st_dev,
          .inode = attributes.st_ino,
          .size_bytes = attributes.st_size,
          .modification_time_ns = ToNanoseconds(attributes.st_mtim),
          .status_change_time_ns = ToNanoseconds(attributes.st_ctim)};
}

}  // namespace

absl::StatusOr<FileVersion> FileVersion::FromPath(const Path& path) {
  struct stat attributes{};
  if (stat(path.c_str(), &attributes) != 0) return absl::ErrnoToStatus(errno, "cannot be read");
  return ToFileVersion(attributes);
}

absl::StatusOr<FileVersion> FileVersion::FromDescriptor(int descriptor) {
  struct stat attributes{};
  if (fstat(descriptor, &attributes) != 0) return absl::ErrnoToStatus(errno, "cannot be read");
  return ToFileVersion(attributes);
}

absl::Status FileVersion::ValidateUnchanged(const absl::StatusOr<FileVersion>& current) const {
  if (current.ok() && current->inode == inode && current->size_bytes == size_bytes &&
      current->modification_time_ns == modification_time_ns)
    return absl::OkStatus();
  return absl::AbortedError(
      "the file changed while it was read; try again when no other program is writing it");
}

absl::Status FileVersion::ValidateUnchanged(const Path& path) const {
  return ValidateUnchanged(FromPath(path));
}

absl::Status FileVersion::ValidateUnchanged(int descriptor) const {
  return ValidateUnchanged(FromDescriptor(descriptor));
}

std::string FileVersion::ToString() const {
  return absl::StrCat(device, ":", inode, ":", size_bytes, ":", modification_time_ns, ":",
                      status_change_time_ns);
}

}  // namespace slideaug
