#include "cli/flags/command_line.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>

#include "cli/bundled_files.h"
#include "cli/flags/command_flags.h"
#include "cli/flags/encoders_command.h"
#include "client/command_line/program.h"

namespace slideaug {
namespace {

// Returns only on failure.
absl::Status ExecuteProgram(std::string_view file_name, char** argv) {
  const Path path = GetInstallationPrefix() / "libexec" / file_name;
  if (path == GetExecutablePath())
    return absl::InternalError(absl::StrCat(path.string(), " has no handler for this command"));
  execv(path.c_str(), argv);
  return absl::ErrnoToStatus(errno, path.string() + ": cannot be run; reinstall slideaug");
}

}  // namespace

int RunCommandLine(int argc, char** argv, const CommandHandlers& handlers) {
  // `top` and `killall` see the same name for all three executables.
  prctl(PR_SET_NAME, "slideaug");
  const auto select_handler = [argv]<typename Args>(
                                  const CommandHandler<Args>& handler,
                                  std::string_view file_name = "slideaug-engine") {
    return [&handler, file_name, argv](const Args& args) {
      return handler ? handler(args) : ExecuteProgram(file_name, argv);
    };
  };
  Program program("slideaug", "Online augmentation for computational pathology");
  program.AddCommand("study",
                     "Measure what augmentation gains on a cohort: train the denoisers and the "
                     "classifiers of every fold, and write a report",
                     "bags --labels labels.csv --out study", AddStudyFlags,
                     select_handler(handlers.study));
  program.AddCommand("serve", "Serve models to training jobs over gRPC",
                     "--models models --styles paintings", AddServeFlags,
                     select_handler(handlers.serve));
  program.AddCommand("augment", "Augment bags of tile features with a denoiser",
                     "slide.h5 --out new.h5 --model lung.safetensors", AddAugmentFlags,
                     select_handler(handlers.augment));
  program.AddCommand("stylize", "Apply style transfer or another image augmentation to tiles",
                     "tiles --out styled --style paintings", AddStylizeFlags,
                     select_handler(handlers.stylize));
  program.AddCommand("tiles", "Cut the tissue of slides into tiles", "slide.svs --out tiles",
                     AddTilesFlags, select_handler(handlers.tiles));
  program.AddCommand("extract", "Encode slides or tiles as bags of tile features",
                     "slides --encoder resnet18 --out bags --views 8xcomposed", AddExtractFlags,
                     select_handler(handlers.extract));
  program.AddCommand("encoders",
                     "List the encoder names of Trident, STAMP and CLAM that --encoder accepts",
                     "virchow2", AddEncodersFlags, RunEncodersCommand);
  program.AddCommand("check-bags",
                     "Check that an encoder reproduces existing bags from their slides",
                     "slide.svs --bags slide.h5 --encoder resnet18", AddCheckBagsFlags,
                     select_handler(handlers.check_bags));
  program.AddCommand("train-denoiser", "Train a denoiser, the model that augments bags",
                     "bags --out lung.safetensors", AddTrainDenoiserFlags,
                     select_handler(handlers.train_denoiser));
  program.AddCommand("import-histaug", "Convert a HistAug checkpoint to a model that augments bags",
                     "sofieneb/histaug-uni --out histaug-uni.safetensors", AddImportHistAugFlags,
                     select_handler(handlers.import_histaug));
  program.AddCommand("import-adain", "Convert PyTorch AdaIN weights to a style model",
                     "--encoder vgg_normalised.pth --decoder decoder.pth --out adain.safetensors",
                     AddImportAdainFlags, select_handler(handlers.import_adain));
  program.AddCommand(
      "train-style", "Train the decoder of an AdaIN style model",
      "--encoder vgg_normalised.pth --tiles tiles --styles paintings --out adain.safetensors",
      AddTrainStyleFlags, select_handler(handlers.train_style));
  program.AddCommand(
      "distill-style", "Train a small, fast student model to imitate an AdaIN style model",
      "--teacher adain.safetensors --tiles tiles --styles paintings --out fast.safetensors",
      AddDistillStyleFlags, select_handler(handlers.distill_style));
  program.AddCommand("style-bank", "Precompute the style statistics of images as a .styles bank",
                     "paintings --out paintings.styles", AddStyleBankFlags,
                     select_handler(handlers.style_bank));
  program.AddCommand("inspect", "Describe a bag, a slide, an image, a model or a server's models",
                     "slide.h5", AddInspectFlags,
                     select_handler(handlers.inspect, "slideaug-inspect"));
  program.AddCommand("bench", "Measure the throughput of a model",
                     "--model lung.safetensors --clients 4", AddBenchFlags,
                     select_handler(handlers.bench));
  program.AddCommand("demo", "Train, serve and use models on a synthetic cohort", "--out demo",
                     AddDemoFlags, select_handler(handlers.demo));
  return program.Run(argc, argv);
}

}  // namespace slideaug
