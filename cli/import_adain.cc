#include <iostream>

#include "cli/commands.h"
#include "cli/model_path.h"
#include "core/base/output_writer.h"
#include "core/models/style/import.h"

namespace slideaug {

absl::Status RunImportAdainCommand(const ImportAdainArgs& args) {
  ABSL_RETURN_IF_ERROR(ValidateModelExtension(args.output_path));
  ABSL_ASSIGN_OR_RETURN(
      const OutputWriter writer,
      OutputWriter::LockFile(
          args.output_path,
          {.overwrite = args.overwrite, .input_paths = {args.encoder_path, args.decoder_path}}));
  ABSL_ASSIGN_OR_RETURN(const ModelFile model, ImportAdaIn(args.encoder_path, args.decoder_path));
  // The conversion is deterministic, so the writer recognises an earlier result by its bytes.
  ABSL_RETURN_IF_ERROR(writer.Write(args.output_path, /*origin=*/{},
                                    [&](const Path& path) { return WriteModelFile(model, path); }));
  std::cout << "wrote " << args.output_path.string() << ": " << model.GetMetadata("width")
            << " feature channels, encoder layout " << model.GetMetadata("encoder_layout") << '\n';
  return absl::OkStatus();
}

}  // namespace slideaug
