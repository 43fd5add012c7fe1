#pragma once

#include <string>
#include <vector>

#include "cli/commands.h"

// The `study` command. It has only the arguments that it needs itself; slideaug-trainer declares
// and validates all others.

namespace slideaug {

struct StudyArgs {
  std::vector<std::string> trainer_arguments;  // Passed unchanged. They include the bags.
  std::vector<std::string> label_paths;
  Path output_directory;
  std::vector<std::string> methods = {"none", "default"};
  std::string server_address;
  std::string model;  // A model name if `server_address` is set, otherwise a file path.
  // The settings that all denoisers of the study share. The trainer receives the seed, the device,
  // the thread count, `overwrite` and `config.skip_distribution_check` too.
  TrainDenoiserArgs denoiser;
  DenoiserConfig::Architecture augdiff_architecture = DenoiserConfig::Architecture::kMlp;
  GivenFlags given_flags;
  std::string command_line;  // Only for the report.
};
absl::Status RunStudyCommand(const StudyArgs& args);

}  // namespace slideaug
