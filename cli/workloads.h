#pragma once

#include <functional>

#include "cli/backend.h"
#include "cli/commands.h"

namespace slideaug {

// Makes one call for one client and returns the number of rows or tiles processed. Repeatable.
using Workload = std::function<absl::StatusOr<int64_t>()>;

// Creates the call that `bench` measures for `model`, a denoiser or a style model, on synthetic
// data. `backend` must outlive the workload.
absl::StatusOr<Workload> CreateWorkload(const Backend& backend, const v1::ModelInfo& model,
                                        const BenchArgs& args);

}  // namespace slideaug
