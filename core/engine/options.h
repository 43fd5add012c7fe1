#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "core/api/model_info.h"
#include "core/base/files.h"
#include "core/models/encoders/config.h"

namespace slideaug {

struct BatchStats;

struct EngineOptions {
  std::vector<Path> model_paths;
  std::vector<EncoderConfig> encoders;
  Path data_root;    // If empty, requests cannot name a file.
  Path styles_path;  // A style bank, an image or a directory of images.
  // Loaded if `model_paths` has no style model.
  Path default_style_model_path;
  // Used if `styles_path` is empty, for the models that have this bank's encoder.
  Path default_styles_path;
  std::string device = "auto";  // One name, or several separated by commas.
  std::string precision = "auto";
  // Whether GPU executors load kernels and capture graphs at start-up instead of at first use.
  bool warm_up = true;
  int thread_count = 0;  // Cores to compute on; 0 means all.
  int64_t buffer_bytes = int64_t{1} << 30;
  int max_session_count = 256;  // For each pipeline of each device.
  // The longest that a partial batch waits for more input. The default depends on the device.
  std::optional<absl::Duration> batch_window;
  // A batch that runs longer makes the engine unhealthy.
  absl::Duration batch_execution_timeout = absl::Minutes(10);
  std::function<void(ModelKind, const BatchStats&)> on_batch;
};

}  // namespace slideaug
