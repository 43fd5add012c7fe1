#pragma once

#include <functional>

#include "cli/commands.h"
#include "cli/import_histaug.h"
#include "cli/serve.h"
#include "cli/study.h"

// Loading LibTorch, gRPC and OpenCV takes longer than many commands do, so `slideaug` is three
// executables with one command line:
//
//   bin/slideaug               Prints help, the version and usage errors. It has no handlers.
//   libexec/slideaug-inspect   Runs `inspect`. It does not link LibTorch.
//   libexec/slideaug-engine    Runs all other commands.

namespace slideaug {

template <typename Args>
using CommandHandler = std::function<absl::Status(const Args&)>;

// The commands that one executable links.
struct CommandHandlers {
  CommandHandler<StudyArgs> study;
  CommandHandler<ServeArgs> serve;
  CommandHandler<AugmentArgs> augment;
  CommandHandler<StylizeArgs> stylize;
  CommandHandler<TilesArgs> tiles;
  CommandHandler<ExtractArgs> extract;
  CommandHandler<CheckBagsArgs> check_bags;
  CommandHandler<TrainDenoiserArgs> train_denoiser;
  CommandHandler<ImportHistAugArgs> import_histaug;
  CommandHandler<ImportAdainArgs> import_adain;
  CommandHandler<TrainStyleArgs> train_style;
  CommandHandler<DistillStyleArgs> distill_style;
  CommandHandler<StyleBankArgs> style_bank;
  CommandHandler<InspectArgs> inspect;
  CommandHandler<BenchArgs> bench;
  CommandHandler<DemoArgs> demo;
};

// Parses the command line, runs the selected command and returns the exit code. If `handlers` lacks
// the command, the executable that has it replaces this process and parses the command line again.
int RunCommandLine(int argc, char** argv, const CommandHandlers& handlers);

}  // namespace slideaug
