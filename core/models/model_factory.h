#pragma once

#include <memory>
#include <string>
#include <variant>

#include "core/base/files.h"
#include "core/models/encoders/config.h"
#include "core/models/model.h"

namespace slideaug {

struct ModelConfig {
  std::variant<Path, EncoderConfig> source;  // A slideaug model file, or a pretrained encoder.
  std::string precision = "auto";
};

// Loads a model on the executor's device and waits until its weights are there. Errors name the
// source.
absl::StatusOr<std::unique_ptr<Model>> CreateModel(const ModelConfig& config,
                                                   DeviceExecutor& executor);

}  // namespace slideaug
