#pragma once

#include <string>

#include "core/base/files.h"

namespace slideaug::histaug {

// Returns a model's `training_bags` for a table of slides, such as the authors' train.csv.
absl::StatusOr<std::string> ReadTrainingFingerprints(const Path& table_path);

}  // namespace slideaug::histaug
