#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "core/base/files.h"
#include "core/models/encoders/config.h"
#include "server/server.h"

// Separate from commands.h, so that the other commands compile without the server's headers.

namespace slideaug {

struct ServeArgs {
  Path models_directory;
  std::vector<std::string> encoder_names;
  EncoderConfig encoder_config;  // Applies to every entry of `encoder_names`.
  ServerOptions server = {.listen_address = "127.0.0.1:50051",
                          .calls = {.log_level = CallLog::Level::kErrors}};
  int64_t gpu_memory_bytes = 0;  // Limit on each GPU; 0 means no limit.
  // Shorter than the 30 seconds after which Kubernetes and Slurm send SIGKILL.
  absl::Duration grace_period = absl::Seconds(20);
};
absl::Status RunServeCommand(ServeArgs args);

}  // namespace slideaug
