#pragma once

#include "core/api/model_files.h"
#include "core/base/files.h"

namespace slideaug {

inline Path GetExecutablePath() { return std::filesystem::read_symlink("/proc/self/exe"); }

// The directory that contains bin, libexec and share.
inline Path GetInstallationPrefix() { return GetExecutablePath().parent_path().parent_path(); }

inline Path GetBundledFilePath(std::string_view file_name) {
  return GetInstallationPrefix() / "share/slideaug" / file_name;
}
inline Path GetBundledStyleModelPath() { return GetBundledFilePath(kBundledStyleModelName); }
inline Path GetBundledStyleBankPath() { return GetBundledFilePath(kBundledStyleBankName); }

}  // namespace slideaug
