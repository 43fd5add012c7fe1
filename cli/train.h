#pragma once

#include <span>
#include <string_view>

#include "cli/commands.h"

namespace slideaug {

// Also validates the extension of `model_path`.
absl::StatusOr<OutputWriter> LockModel(const Path& model_path, const OutputOptions& options);

void PrintModelSummary(const Path& model_path, bool was_up_to_date, std::string_view provenance);

// Trains a denoiser with `args.config` and prints its report. Locks the model unless `args.options`
// has a writer.
absl::Status TrainOnBagFiles(TrainDenoiserArgs args, std::span<const Path> bag_paths);

}  // namespace slideaug
