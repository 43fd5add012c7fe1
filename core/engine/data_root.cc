#include "core/engine/data_root.h"

#include <algorithm>

#include "absl/strings/str_replace.h"

namespace slideaug {

namespace fs = std::filesystem;

absl::StatusOr<DataRoot> DataRoot::Open(const Path& directory) {
  if (!fs::is_directory(directory))
    return MakeInvalidArgumentError("--data-root must be a directory; got ", directory.string());
  DataRoot root;
  root.directory_ = fs::canonical(directory);
  return root;
}

bool DataRoot::ContainsPath(const Path& path) const {
  std::error_code error;
  const Path canonical_path = fs::weakly_canonical(path, error);
  return !error && std::ranges::mismatch(directory_, canonical_path).in1 == directory_.end();
}

absl::StatusOr<Path> DataRoot::ResolvePath(const std::string& relative_path) const {
  if (relative_path.empty() || relative_path.size() > 1024 || relative_path.contains('\0')) {
    return MakeInvalidArgumentError("path must have 1 to 1024 bytes and no null byte; got ",
                                    relative_path.size(), " bytes");
  }
  const auto make_error = [&](std::string_view subject) {
    return absl::PermissionDeniedError(
        absl::StrCat(relative_path, ": ", subject, " outside the data root"));
  };
  Path path = directory_ / relative_path;
  if (Path(relative_path).is_absolute() || std::ranges::contains(Path(relative_path), Path("..")) ||
      !ContainsPath(path))
    return make_error("the path resolves");

  const std::string extension = GetExtension(path);
  // The index file of these formats can name any path.
  if (extension == ".vms" || extension == ".vmu") return make_error("this format can name files");
  Path companion_directory = path;
  if (extension == ".mrxs") companion_directory.replace_extension();
  if (extension == ".dcm") companion_directory = path.parent_path();
  std::error_code ignored_error;  // A single-file slide has no such directory.
  for (const Path& companion : fs::directory_iterator(companion_directory, ignored_error)) {
    if (!ContainsPath(companion)) return make_error("one of the slide's files resolves");
  }
  return path;
}

absl::Status DataRoot::RedactStatus(const absl::Status& status) const {
  const std::string prefix = directory_.string() + "/";
  if (directory_ == "/" || !status.message().contains(prefix)) return status;
  return {status.code(), absl::StrReplaceAll(status.message(), {{prefix, ""}})};
}

}  // namespace slideaug
