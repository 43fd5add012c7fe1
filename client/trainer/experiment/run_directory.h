#pragma once

#include <optional>
#include <span>
#include <string>

#include "client/trainer/cohort/cohort.h"
#include "client/trainer/experiment/experiment.h"
#include "core/base/output_writer.h"
#include "core/base/status.h"

// Protects the --out directory of `mil`, `study` and `tiles`.

namespace slideaug::trainer {

absl::StatusOr<OutputWriter> LockRunDirectory(const ExperimentOptions& options,
                                              const Cohort& cohort);

// Fails if the directory has a model or report of other data or settings, unless --overwrite is
// set. Call it before training. Returns the origin with which to write the report.
// `evaluation_digest` covers the settings that affect the report but no model. Every sample with a
// path must have its digest.
absl::StatusOr<OutputOrigin> ValidateRunDirectory(const OutputWriter& writer,
                                                  const ExperimentOptions& options,
                                                  std::span<const Trial> trials,
                                                  const Cohort& cohort,
                                                  const std::optional<Cohort>& shifted_cohort,
                                                  const std::string& evaluation_digest = "");

// Returns the origin of the files that a trial derives from its model, such as attention tables.
// ValidateRunDirectory has established that the trial's paths belong to this command.
inline OutputOrigin GetTrialFileOrigin() {
  return {.has_matching_metadata = [](const Path& /*path*/) { return true; }};
}

}  // namespace slideaug::trainer
