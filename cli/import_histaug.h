#pragma once

#include <string>

#include "core/models/histaug/import.h"

namespace slideaug {

struct ImportHistAugArgs {
  std::string checkpoint;  // A file, a directory or a Hugging Face repository id.
  Path output_path;
  histaug::ImportOptions options;
  bool overwrite = false;
};
absl::Status RunImportHistAugCommand(const ImportHistAugArgs& args);

}  // namespace slideaug
