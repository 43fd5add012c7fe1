// The flags of the commands that process tiles and create style models.

#include "cli/flags/command_flags.h"
#include "cli/flags/shared_flags.h"
#include "client/command_line/common_flags.h"

namespace slideaug {
namespace {

constexpr const char* kStyleModelHelp =
    "Style model for the view 'style': a .safetensors file or, with --server, the name of a model "
    "on the server; default: the bundled model or, with --server, the server's only style model";
constexpr const char* kVggEncoderHelp =
    "PyTorch state dict of the VGG encoder, such as vgg_normalised.pth";

}  // namespace

void AddStylizeFlags(CLI::App& app, StylizeArgs& args) {
  app.add_option("in", args.input_path, "An image, a directory of images, or a slide")->required();
  app.add_option("--out", args.output_path,
                 "Output file, whose extension selects the format, or output directory")
      ->required();
  AddFlagWithDefault(app, "--view", args.view_name,
                     "Image augmentation to apply, such as composed, style (style transfer) or "
                     "rotation+stain; the end of this help lists the steps");
  app.footer(FormatViewHelp() + '\n' + app.get_footer());
  AddStyleFlags(app, args.style);
  app.add_option("--output-size", args.style.options.output_size,
                 "Short side of the output images, in pixels; default: the size of each input");
  AddSlideFlags(app, args.slide);
  AddBackendFlags(app, args.backend, kStyleModelHelp);
  AddRemoteInputFlags(app, args.remote);
  AddOverwriteFlag(app, args.overwrite);
}

void AddTilesFlags(CLI::App& app, TilesArgs& args) {
  app.add_option("slide", args.input_path, "A slide, or a directory of slides")->required();
  app.add_option("--out", args.output_directory,
                 "Output directory for the PNG tiles and a thumbnail that shows their positions")
      ->required();
  AddSlideFlags(app, args.slide);
  app.add_option("--threads", args.slide.thread_count, "Number of CPU threads; default: all cores")
      ->check(CLI::Range(1, 1024));
  AddOverwriteFlag(app, args.overwrite);
}

void AddExtractFlags(CLI::App& app, ExtractArgs& args) {
  app.add_option("input", args.input_path,
                 "A slide, a directory of slides, a directory of tiles, or a directory with one "
                 "subdirectory of tiles per slide")
      ->required();
  app.add_option("--out", args.output_directory,
                 "Output directory for the bags, one .h5 file per slide; bags that are already "
                 "complete are skipped")
      ->required();
  AddChoiceFlag(app, "--format", args.format,
                {{"trident", ExtractionFormat::kTrident},
                 {"clam", ExtractionFormat::kClam},
                 {"stamp", ExtractionFormat::kStamp}},
                "Program that must read the bags: trident writes NAME.h5, clam writes "
                "h5_files/NAME.h5 and pt_files/NAME.pt, and stamp writes NAME.h5 with coordinates "
                "in micrometres. slideaug reads all three; default: trident");
  app.add_option("--encoder", args.encoder.name,
                 absl::StrCat("Tile encoder: ", kEncoderSourceHelp,
                              ". With --server, the name of an encoder on the server"))
      ->required();
  AddListFlag(
      app, "--views", args.view_names,
      "Also encode each tile after these views (image augmentations), separated by commas; "
      "the end of this help lists the steps. 6xcomposed means six draws of composed, augdiff "
      "means rotation,elastic,affine,blur,colour,hed, and all adds stain, macenko, reinhard "
      "and style; default: none");
  app.footer(FormatViewHelp() + '\n' + app.get_footer());
  AddSlideFlags(app, args.slide);
  AddStyleFlags(app, args.style);
  AddBackendFlags(app, args.backend, kStyleModelHelp);
  for (CLI::Option* flag : AddEncoderInputFlags(app, args.encoder)) flag->excludes("--server");
  AddRemoteInputFlags(app, args.remote);
  app.get_option("--sample")
      ->description("Encode at most this many randomly selected tiles of each slide; default: all")
      ->remove_needs(app.get_option("--remote"));
  for (const char* name : {"--mpp", "--size"}) {
    CLI::Option* flag = app.get_option(name);
    flag->description(flag->get_description() +
                      ", unless `slideaug encoders` lists another value for the encoder");
  }
  AddOverwriteFlag(app, args.overwrite);
}

void AddDistillStyleFlags(CLI::App& app, DistillStyleArgs& args) {
  app.add_option("--teacher", args.teacher_path,
                 "Style model to imitate: a .safetensors file from import-adain or train-style")
      ->required();
  app.add_option(
      "--from", args.initial_student_path,
      "Fine-tune this existing student of the same teacher; default: random initial weights");
  AddStyleTrainingFlags(app, args.config);
  AddFlagWithDefault(app, "--tile-luminance", args.distillation.tile_luminance_weight,
                     "Weight of the tile's luminance in the student's target: 0 imitates the "
                     "teacher exactly, and 0.5, as in the bundled model, keeps chromatin visible");
  AddFlagWithDefault(app, "--steps-per-batch", args.distillation.steps_per_batch,
                     "Number of steps that train on each batch of the teacher's outputs; more "
                     "steps make each step faster")
      ->check(CLI::Range(1, 16));
  AddOverwriteFlag(app, args.overwrite);
}

void AddTrainStyleFlags(CLI::App& app, TrainStyleArgs& args) {
  app.add_option("--encoder", args.encoder_path, kVggEncoderHelp)->required();
  CLI::Option* decoder_flag = app.add_option(
      "--decoder", args.initial_decoder_path,
      "PyTorch state dict of a decoder to fine-tune; default: random initial weights");
  AddFlagWithDefault(app, "--depth", args.encoder_depth,
                     "Use the encoder up to the layer relu<depth>_1; a shallower encoder is used "
                     "up to its last such layer")
      ->check(CLI::Range(1, 5))
      ->excludes(decoder_flag);
  AddStyleTrainingFlags(app, args.config);
  AddOverwriteFlag(app, args.overwrite);
}

void AddStyleBankFlags(CLI::App& app, StyleBankArgs& args) {
  app.add_option("images", args.images_path,
                 "Directory of style images, such as paintings, photographs or tiles")
      ->required();
  app.add_option("--out", args.output_path, "Style bank to write; the name must end in .styles")
      ->required();
  app.add_option("--model", args.model_path,
                 "Style model (.safetensors) that will use the bank; default: the bundled model");
  AddEngineFlags(app, args.engine, args.gpu_memory_bytes);
  AddOverwriteFlag(app, args.overwrite);
}

void AddImportAdainFlags(CLI::App& app, ImportAdainArgs& args) {
  app.add_option("--encoder", args.encoder_path, kVggEncoderHelp)->required();
  app.add_option("--decoder", args.decoder_path,
                 "PyTorch state dict of the matching decoder, such as decoder.pth")
      ->required();
  app.add_option("--out", args.output_path,
                 "Model file to write; the name must end in .safetensors")
      ->required();
  AddOverwriteFlag(app, args.overwrite);
}

}  // namespace slideaug
