#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/common_args.h"
#include "client/command_line/given_flags.h"
#include "core/api/extraction_format.h"
#include "core/models/encoders/config.h"
#include "core/training/diffusion/train_denoiser.h"
#include "core/training/style/style_training.h"

// The arguments and entry point of every command except `serve` and `study`; cli/flags binds the
// arguments to flags. A command prints results on standard output and progress on standard error,
// and returns OK only if it processed every input.

namespace slideaug {

struct AugmentArgs {
  Path input_path;
  Path output_path;
  BackendArgs backend;
  BagOptions options;
  std::vector<std::string> view_names;
  RemoteInputArgs remote;
  bool overwrite = false;
  GivenFlags given_flags;
};
absl::Status RunAugmentCommand(AugmentArgs args);

struct StylizeArgs {
  Path input_path;
  Path output_path;
  BackendArgs backend;
  std::string view_name = "style";
  StyleArgs style;
  SlideArgs slide;
  RemoteInputArgs remote;
  bool overwrite = false;
  GivenFlags given_flags;
};
absl::Status RunStylizeCommand(StylizeArgs args);

struct TilesArgs {
  Path input_path;
  Path output_directory;
  SlideArgs slide;
  bool overwrite = false;
};
absl::Status RunTilesCommand(const TilesArgs& args);

struct ExtractArgs {
  Path input_path;
  Path output_directory;
  ExtractionFormat format = ExtractionFormat::kTrident;
  BackendArgs backend;
  EncoderConfig encoder;
  std::vector<std::string> view_names;
  // The default seed is fixed, so that a resumed run produces the same bags as an uninterrupted
  // run.
  StyleArgs style{.options = {.randomness = {.seed = 0}}};
  SlideArgs slide;
  RemoteInputArgs remote;
  bool overwrite = false;
  GivenFlags given_flags;
};
absl::Status RunExtractCommand(ExtractArgs args);

struct InspectArgs {
  std::string target;  // A model name if `server_address` is set, otherwise a file path.
  std::string server_address;
  ClientOptions client;
};
absl::Status RunInspectCommand(const InspectArgs& args);

// The settings with which a command encodes a random sample of each slide's tiles.
struct SamplingArgs {
  ExtractArgs extraction;       // Its input, encoder, tiling and engine options.
  Path existing_bags_path;      // If set, these bags provide the tile positions and are reproduced.
  int64_t tiles_per_slide = 0;  // If 0, it is derived from the number of slides.
  // The limit of the median relative error with which the existing bags are reproduced.
  std::optional<double> max_feature_error;
  // The values of the given flags that apply only to sampling, by flag name.
  std::map<std::string, std::string> flag_values;
};

struct CheckBagsArgs {
  SamplingArgs sampling;
  GivenFlags given_flags;
};
absl::Status RunCheckBagsCommand(CheckBagsArgs args);

struct TrainDenoiserArgs {
  Path input_path;  // Bags, slides or tile directories.
  Path model_path;
  TrainingOptions options;
  DenoiserConfig config;
  std::vector<std::string> view_names;
  Path labels_path;  // The sites of the bags.
  Path reference_bags_path;
  Path reference_labels_path;
  SamplingArgs sampling;
  bool overwrite = false;
  GivenFlags given_flags;
};
absl::Status RunTrainDenoiserCommand(TrainDenoiserArgs args);

struct DistillStyleArgs {
  Path teacher_path;
  Path initial_student_path;
  StyleTrainingConfig config{.batch_size = 16, .crop_size = 96};
  DistillationOptions distillation;
  bool overwrite = false;
};
absl::Status RunDistillStyleCommand(DistillStyleArgs args);

struct TrainStyleArgs {
  Path encoder_path;
  Path initial_decoder_path;
  int encoder_depth = 4;
  StyleTrainingConfig config{.batch_size = 8, .crop_size = 256};
  bool overwrite = false;
};
absl::Status RunTrainStyleCommand(TrainStyleArgs args);

struct StyleBankArgs {
  Path images_path;
  Path output_path;
  Path model_path;
  EngineOptions engine;
  int64_t gpu_memory_bytes = 0;  // Limit on each GPU; 0 means no limit.
  bool overwrite = false;
};
absl::Status RunStyleBankCommand(StyleBankArgs args);

struct ImportAdainArgs {
  Path encoder_path;
  Path decoder_path;
  Path output_path;
  bool overwrite = false;
};
absl::Status RunImportAdainCommand(const ImportAdainArgs& args);

struct BenchArgs {
  BackendArgs backend;
  std::string transport = "tcp";
  int client_count = 1;
  double duration_seconds = 5;
  int round_count = 5;
  bool print_json = false;
  int64_t row_count = 10'000;
  int64_t feature_width = 1024;
  std::string dtype_name = "float32";
  std::string memory_kind = "host";
  BagOptions bag_options;
  int tile_count = 1;
  int tile_size = 256;
  Path image_path;
  std::string view_name;
  TileOptions tile_options;
  GivenFlags given_flags;
};
absl::Status RunBenchCommand(BenchArgs args);

struct DemoArgs {
  Path output_directory = "demo";
  Path slide_path;
  Path encoder_path;
  Path decoder_path;
  bool overwrite = false;
};
absl::Status RunDemoCommand(const DemoArgs& args);

}  // namespace slideaug
