#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "core/base/files.h"
#include "core/base/output_writer.h"

// The options and results that all training loops share.

namespace slideaug {

struct TrainingProgress {
  int64_t step = 0;
  double initial_error = 0;  // Validation error before the first step.
  double best_error = 0;     // Validation error of the weights at `best_step`.
  int64_t best_step = 0;
};

struct TrainingOptions {
  std::string device = "auto";
  int thread_count = 0;  // 0 means all cores.
  uint64_t seed = 0;
  int64_t max_step_count = 20'000;
  // When the limit is reached, training writes a checkpoint and the best model so far.
  absl::Duration time_limit = absl::InfiniteDuration();
  // Called after every step, on the training thread.
  std::function<void(const TrainingProgress&)> on_progress;
  // Receives complete lines about skipped inputs and ignored checkpoints.
  std::function<void(std::string_view)> on_note = [](std::string_view /*lines*/) {};
  // If set, it must hold the lock on the model's path, and it protects existing files. Otherwise
  // the caller is responsible for both.
  std::optional<OutputWriter> writer;
};

enum class StopReason : uint8_t { kEarlyStopping, kMaxStepCount, kTimeLimit };

struct TrainingReport {
  TrainingProgress progress;
  StopReason stop_reason = StopReason::kMaxStepCount;
  int64_t resumed_step = 0;  // The step of the checkpoint that was restored; 0 if there was none.
  std::string provenance;
  bool was_up_to_date = false;  // An earlier run of the same command finished the model.
};

inline Path GetCheckpointPath(const Path& model_path) {
  return model_path.string() + ".checkpoint";
}

}  // namespace slideaug
