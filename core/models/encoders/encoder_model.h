#pragma once

#include "core/models/encoders/config.h"
#include "core/models/model.h"

namespace slideaug {

// Serves a patch encoder, which it downloads if necessary.
absl::StatusOr<std::unique_ptr<Model>> CreateEncoderModel(const EncoderConfig& config,
                                                          std::string_view precision,
                                                          DeviceExecutor& executor);

}  // namespace slideaug
