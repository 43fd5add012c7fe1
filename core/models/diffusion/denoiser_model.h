#pragma once

#include "core/models/diffusion/denoiser_architecture.h"
#include "core/models/model.h"

namespace slideaug {

// Serves a denoiser of any architecture. Completes `info` from the file.
absl::StatusOr<std::unique_ptr<Model>> CreateDenoiserModel(const DenoiserArchitecture& architecture,
                                                           const ModelFile& file, ModelInfo info,
                                                           std::string_view precision,
                                                           DeviceExecutor& executor);

}  // namespace slideaug
