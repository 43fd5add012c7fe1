#pragma once

#include <cstdint>
#include <string>

#include "client/cpp/client.h"
#include "core/api/requests.h"
#include "core/base/files.h"
#include "core/engine/options.h"

// Argument groups that several commands share.

namespace slideaug {

// Selects where a command's model runs: on a remote server, or in this process.
struct BackendArgs {
  std::string server_address;  // Empty means in this process.
  std::string model;           // A model name if `server_address` is set, otherwise a file path.
  EngineOptions engine;
  int64_t gpu_memory_bytes = 0;  // Limit on each GPU; 0 means no limit.
  ClientOptions client;
};

struct RemoteInputArgs {
  bool enabled = false;      // The input path is relative to the server's --data-root.
  int64_t sample_count = 0;  // Maximum number of randomly selected rows or tiles; 0 means all.
};

struct SlideArgs {
  Tiling tiling;
  Path coords_path;
  int thread_count = 0;
};

struct StyleArgs {
  Path style_path;
  Path reference_path;
  TileOptions options;
};

}  // namespace slideaug
