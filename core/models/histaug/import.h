#pragma once

#include <string>
#include <vector>

#include "core/io/weights/model_file.h"

namespace slideaug::histaug {

struct ImportOptions {
  Path config_path;     // See Config::Find.
  std::string encoder;  // Replaces the checkpoint's.
  std::vector<std::string>
      transforms;                  // Texts of TransformSetting, which replace the checkpoint's.
  Path training_slides_path;       // A table, with which a study detects leakage.
  std::vector<std::string> order;  // Empty for a random order.
};

// Converts a Lightning checkpoint, a state dict or the weights of a Hugging Face model. The model's
// provenance states where its configuration came from.
absl::StatusOr<ModelFile> ImportCheckpoint(const Path& weights_path, const ImportOptions& options);

}  // namespace slideaug::histaug
