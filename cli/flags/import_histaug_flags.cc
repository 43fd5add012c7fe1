#include "cli/flags/command_flags.h"
#include "client/command_line/common_flags.h"

namespace slideaug {

void AddImportHistAugFlags(CLI::App& app, ImportHistAugArgs& args) {
  app.add_option("checkpoint", args.checkpoint,
                 "A Hugging Face repository (sofieneb/histaug-uni, -conch, -conch_v15, -virchow2 "
                 "or -hoptimus1), its downloaded directory or weights file, a Lightning "
                 "checkpoint, or a state dict. HistAug is published under CC BY 4.0")
      ->required();
  app.add_option("--out", args.output_path,
                 "Model file to write; the name must end in .safetensors")
      ->required();
  app.add_option("--config", args.options.config_path,
                 "The checkpoint's config.json or config_used.json; default: the configuration in "
                 "or beside the checkpoint, or else that of the published models")
      ->check(CLI::ExistingFile);
  app.add_option("--encoder", args.options.encoder,
                 "Name of the encoder whose bags the model accepts, such as uni_v1; default: the "
                 "one that the checkpoint or its repository names");
  app.add_option(
         "--training-slides", args.options.training_slides_path,
         "Table of the slides that the checkpoint was trained on, with the column slide_id: "
         "src/histaug/dataset_csv/train.csv in HistAug's repository for a published model. "
         "A study needs it to exclude leakage, unless the model is a published one and the "
         "cohort is not from TCGA")
      ->check(CLI::ExistingFile);
  AddListFlag(app, "--transforms", args.options.transforms,
              "Replace the distribution of single transformations. brightness, contrast, gamma, "
              "hed, hue and saturation take a range or a value in [-0.5, 0.5], as in "
              "hue=-0.1..0.1; crop, dilation, erosion, gaussian_blur, h_flip, rotation and v_flip "
              "take a probability or an integer, as in crop@p=0.5 or rotation=2; 0 disables any");
  AddListFlag(app, "--order", args.options.order,
              "Names of all transformations, in the order in which they are applied; default: a "
              "random order for each draw");
  AddOverwriteFlag(app, args.overwrite);
}

}  // namespace slideaug
