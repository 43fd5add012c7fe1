#pragma once

#include "core/api/model_files.h"
#include "core/base/files.h"
#include "core/base/status.h"

namespace slideaug {

// Rejects a path whose extension would make `serve --models` ignore the file.
inline absl::Status ValidateModelExtension(const Path& path) {
  if (GetExtension(path) == kModelExtensions[0]) return absl::OkStatus();
  return MakeInvalidArgumentError("the model file name must end in ", kModelExtensions[0],
                                  "; got '", path.string(), "'");
}

}  // namespace slideaug
