#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "absl/status/status.h"

// `slideaug encoders` reads only the encoder table, so every executable runs it itself.

namespace slideaug {

struct EncodersArgs {
  std::string name;  // If empty, all encoders are listed.
};

void AddEncodersFlags(CLI::App& app, EncodersArgs& args);
absl::Status RunEncodersCommand(const EncodersArgs& args);

}  // namespace slideaug
