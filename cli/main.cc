// libexec/slideaug-engine: applies the process-wide settings and runs a command. The flags are in
// cli/flags.

#include "cli/flags/command_line.h"
#include "core/io/images/transforms.h"
#include "core/runtime/process_settings.h"

namespace slideaug {
namespace {

// Wraps a command that processes one image per thread, itself or through an engine. OpenCV's thread
// pool would oversubscribe the CPU.
template <typename CommandFunction>
auto WrapWithoutImageThreadPool(CommandFunction run_command) {
  return [run_command](const auto& args) {
    DisableImageThreadPool();
    return run_command(args);
  };
}

CommandHandlers CreateHandlers() {
  return {
      .study = WrapWithoutImageThreadPool(RunStudyCommand),
      .serve = WrapWithoutImageThreadPool(RunServeCommand),
      .augment = WrapWithoutImageThreadPool(RunAugmentCommand),
      .stylize = WrapWithoutImageThreadPool(RunStylizeCommand),
      .tiles = WrapWithoutImageThreadPool(RunTilesCommand),
      .extract = WrapWithoutImageThreadPool(RunExtractCommand),
      .check_bags = WrapWithoutImageThreadPool(RunCheckBagsCommand),
      .train_denoiser = WrapWithoutImageThreadPool(RunTrainDenoiserCommand),
      .import_histaug = RunImportHistAugCommand,
      .import_adain = RunImportAdainCommand,
      .train_style = RunTrainStyleCommand,
      .distill_style = RunDistillStyleCommand,
      .style_bank = WrapWithoutImageThreadPool(RunStyleBankCommand),
      .bench = WrapWithoutImageThreadPool(RunBenchCommand),
      .demo = WrapWithoutImageThreadPool(RunDemoCommand),
  };
}

}  // namespace
}  // namespace slideaug

// NOLINTNEXTLINE(bugprone-exception-escape): only an invalid flag definition throws
int main(int argc, char** argv) {
  slideaug::ConfigureLibTorchForProcess();
  return slideaug::RunCommandLine(argc, argv, slideaug::CreateHandlers());
}
