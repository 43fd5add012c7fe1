#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/files.h"
#include "core/models/histaug/transforms.h"

namespace slideaug::histaug {

// What a checkpoint's configuration adds to its weights.
struct Config {
  // Reads `config_path` if it is not empty. Otherwise reads the hyperparameters in `weights_path`,
  // or else a configuration file beside it. The result is unset if there is no configuration.
  static absl::StatusOr<std::optional<Config>> Find(const Path& weights_path,
                                                    const Path& config_path);

  std::string source;                      // For messages.
  std::vector<TransformSetting> settings;  // In alphabetical order.
  std::map<std::string, int64_t> sizes;    // Those of input_dim, chunk_size, depth and num_heads.
  std::string encoder;                     // Empty if it is not stated.
  // Whether it has the layout of the authors' Hugging Face models, which training does not write.
  bool is_published = false;
};

// Returns the encoder of the published model whose repository name is part of `name`, or an empty
// string if there is none with `width` features.
std::string FindPublishedEncoder(const std::string& name, int64_t width);

}  // namespace slideaug::histaug
