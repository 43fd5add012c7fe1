#include "cli/flags/shared_flags.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "client/command_line/common_flags.h"

namespace slideaug {

CLI::Option* AddByteSizeFlag(CLI::App& app, const std::string& name, int64_t& byte_count,
                             const std::string& help) {
  return app.add_option(name, byte_count, help)
      ->type_name("SIZE")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""));
}

std::vector<CLI::Option*> AddInferenceFlags(CLI::App& app, EngineOptions& engine,
                                            int64_t& gpu_memory_bytes) {
  return {
      AddByteSizeFlag(
          app, "--gpu-memory", gpu_memory_bytes,
          "Maximum memory for tensors on each GPU, such as 8GiB or 500MB; default: no limit"),
      AddFlagWithDefault(app, "--precision", engine.precision,
                         "Numeric precision of the models: fp32, bf16, fp16, int8, or auto for the "
                         "fastest one that passes an accuracy check against fp32")};
}

std::vector<CLI::Option*> AddEngineFlags(CLI::App& app, EngineOptions& engine,
                                         int64_t& gpu_memory_bytes) {
  std::vector<CLI::Option*> flags = AddDeviceFlags(app, engine.device, engine.thread_count);
  CLI::Option* device_flag = flags[0];
  device_flag->description(device_flag->get_description() +
                           ". A list such as cuda:0,cuda:1 loads the models on each device");
  flags.append_range(AddInferenceFlags(app, engine, gpu_memory_bytes));
  return flags;
}

void AddBackendFlags(CLI::App& app, BackendArgs& args, const std::string& model_help) {
  app.add_option("--model", args.model, model_help);
  CLI::Option* server_flag =
      app.add_option("--server", args.server_address,
                     "Address of a running `slideaug serve`, as HOST:PORT or unix:PATH; by default "
                     "the model runs in this process");
  for (CLI::Option* flag : AddEngineFlags(app, args.engine, args.gpu_memory_bytes))
    flag->excludes(server_flag);
  AddClientFlags(app, args.client);
}

void AddRemoteInputFlags(CLI::App& app, RemoteInputArgs& args) {
  CLI::Option* remote_flag =
      app.add_flag("--remote", args.enabled,
                   "Let the server read the input, which is then the path of one bag or slide "
                   "relative to the server's --data-root")
          ->needs("--server");
  if (CLI::Option* coords_flag = app.get_option_no_throw("--coords"))
    remote_flag->excludes(coords_flag);
  app.add_option("--sample", args.sample_count,
                 "Process at most this many randomly selected rows or tiles; default: all")
      ->needs(remote_flag)
      ->check(CLI::PositiveNumber);
}

void AddSlideFlags(CLI::App& app, SlideArgs& args) {
  Tiling& tiling = args.tiling;
  const std::vector<CLI::Option*> flags = {
      AddFlagWithDefault(app, "--mpp", tiling.mpp,
                         "Resolution of the tiles cut from a slide, in micrometres per pixel"),
      AddFlagWithDefault(app, "--size", tiling.size,
                         "Side length of the tiles cut from a slide, in pixels"),
      AddFlagWithDefault(app, "--min-tissue", tiling.min_tissue,
                         "Keep a tile if at least this fraction of its area is tissue, from 0 to "
                         "1; 0 keeps every tile"),
      app.add_option_function<std::array<int64_t, 4>>(
             "--region",
             [&tiling](const std::array<int64_t, 4>& values) {
               tiling.region = {values[0], values[1], values[2], values[3]};
             },
             "Tile only this rectangle of the slide, in pixels at full resolution (level 0); "
             "default: the whole scanned area")
          ->type_name("X,Y,WIDTH,HEIGHT")
          ->delimiter(',')};
  CLI::Option* coords_flag = AddSavedGridFlags(app, args);
  for (CLI::Option* flag : flags) flag->excludes(coords_flag);
}

CLI::Option* AddSavedGridFlags(CLI::App& app, SlideArgs& args) {
  CLI::Option* coords_flag =
      app.add_option("--coords", args.coords_path,
                     "Use the tile coordinates saved by CLAM, Trident or `slideaug extract` "
                     "instead of detecting tissue: an .h5 file, or a directory with one per slide");
  app.add_option(
      "--slide-mpp", args.tiling.slide_mpp,
      "Scan resolution of the slide, in micrometres per pixel; default: the value in the file. For "
      "a directory of slides, it applies only to files that record no resolution");
  return coords_flag;
}

void AddStyleFlags(CLI::App& app, StyleArgs& args) {
  app.add_option("--style", args.style_path,
                 "Styles for the view 'style', of which each tile gets one at random: an image, a "
                 "directory of images or a .styles bank; default: the server's styles or, without "
                 "--server, the bundled paintings");
  AddFlagWithDefault(app, "--alpha", args.options.alpha,
                     "Strength of the style transfer, from 0 (the network's reconstruction of the "
                     "tile) to 1 (full style)");
  AddContentSizeFlag(app, args.options);
  app.add_option("--reference", args.reference_path,
                 "Image whose staining the views macenko and reinhard normalise tiles to; default: "
                 "built-in H&E values");
  AddRandomnessFlags(app, args.options.randomness);
}

std::vector<CLI::Option*> AddEncoderInputFlags(CLI::App& app, EncoderConfig& encoder) {
  const auto add_channel_flag = [&app](const std::string& name, std::vector<float>& values,
                                       std::string_view statistic_name) {
    return app
        .add_option(name, values,
                    absl::StrCat("R,G,B ", statistic_name,
                                 " that normalise the encoder's input, for pixel values from 0 to "
                                 "1; default: the encoder's own"))
        ->delimiter(',')
        ->allow_extra_args(false);
  };
  CLI::Option* mean_flag = add_channel_flag("--mean", encoder.mean, "means");
  CLI::Option* stddev_flag = add_channel_flag("--std", encoder.stddev, "standard deviations");
  mean_flag->needs(stddev_flag);
  stddev_flag->needs(mean_flag);
  return {mean_flag, stddev_flag,
          app.add_option("--input-size", encoder.input_size,
                         "Side length, in pixels, to which tiles are resized for the encoder; "
                         "default: the encoder's own, or 224")
              ->check(CLI::PositiveNumber)};
}

void AddRandomnessFlags(CLI::App& app, Randomness& randomness) {
  app.add_option("--seed", randomness.seed,
                 absl::StrCat("Random seed; the same seed and epoch reproduce a result; default: ",
                              randomness.seed ? absl::StrCat(*randomness.seed)
                                              : "a new seed, which is printed"));
  AddFlagWithDefault(app, "--epoch", randomness.epoch,
                     "Epoch number; each epoch gives a different augmentation for the same seed");
  app.add_option(
      "--key", randomness.key,
      "Text that selects the random draws together with --seed and --epoch; default: a hash of the "
      "contents of each bag, slide or image");
}

void AddDiffusionFlags(CLI::App& app, BagOptions& options) {
  app.add_option("--strength", options.strength,
                 "Strength of the augmentation, from 0 (unchanged) to 1: the fraction of the "
                 "diffusion steps to run or, for a paired or site model, the fraction of the "
                 "change to apply; default: the model's own, which `inspect` prints");
  AddFlagWithDefault(app, "--steps", options.steps,
                     "Number of diffusion steps at --strength 1. A paired or site model runs "
                     "one pass, so --steps only sets the resolution of its --strength");
}

void AddContentSizeFlag(CLI::App& app, TileOptions& options) {
  AddFlagWithDefault(app, "--content-size", options.content_size,
                     "Short side, in pixels, to which a tile is resized for style transfer, from "
                     "32 to 2048; smaller values are faster but blur nuclei");
}

void AddTrainingFlags(CLI::App& app, Path& model_path, TrainingOptions& options) {
  app.add_option("--out", model_path, "Model file to write; the name must end in .safetensors")
      ->required();
  app.add_option_function<double>(
         "--minutes", [&options](double minutes) { options.time_limit = absl::Minutes(minutes); },
         "Stop after this many minutes, and write the best model so far and a checkpoint; run the "
         "same command again to resume; default: no limit")
      ->check(CLI::PositiveNumber);
  AddFlagWithDefault(app, "--max-steps", options.max_step_count,
                     "Maximum number of optimiser steps, including those before resuming")
      ->check(CLI::PositiveNumber);
  AddFlagWithDefault(app, "--seed", options.seed,
                     "Random seed for the validation split, the initial weights and the batches");
  AddDeviceFlags(app, options.device, options.thread_count);
}

void AddStyleTrainingFlags(CLI::App& app, StyleTrainingConfig& config) {
  app.add_option("--tiles", config.tile_paths, "One or more directories of tiles to train on")
      ->required();
  app.add_option("--styles", config.style_paths,
                 "One or more directories of style images, such as paintings, to train on")
      ->required();
  AddFlagWithDefault(app, "--batch", config.batch_size, "Batch size: number of crops per step")
      ->check(CLI::Range(1, 256));
  AddFlagWithDefault(app, "--crop", config.crop_size,
                     "Side length of the training crops, in pixels")
      ->check(CLI::Range(32, 512));
  AddTrainingFlags(app, config.model_path, config.options);
}

}  // namespace slideaug
