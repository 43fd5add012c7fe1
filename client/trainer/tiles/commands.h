#pragma once

#include <string>

#include "client/trainer/experiment/experiment.h"
#include "core/base/files.h"
#include "core/base/status.h"

// The `tiles` command. main.cc fills its arguments from flags.

namespace slideaug::trainer {

struct TilesArgs {
  ExperimentOptions experiment = {
      .max_epoch_count = 40, .early_stopping_epoch_count = 5, .learning_rate = 4e-3};
  std::string network_name = "mobilenetv2_100";
  int input_size = 224;  // Side length in pixels.
  int batch_size = 32;
  Path stain_reference_path;

  // Optional analyses of the trained models.
  bool run_stylised_test = false;
  bool run_low_pass_test = false;
  int gradient_map_count = 0;
};
absl::Status RunTilesCommand(TilesArgs args);

}  // namespace slideaug::trainer
