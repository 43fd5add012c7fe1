#include "cli/import_histaug.h"

#include <re2/re2.h>

#include <iostream>

#include "cli/model_path.h"
#include "cli/print_field.h"
#include "core/base/output_writer.h"
#include "core/io/weights/weight_file.h"
#include "core/models/encoders/hub.h"

namespace slideaug {
namespace {

absl::StatusOr<Path> ResolveCheckpoint(const std::string& checkpoint) {
  std::string repository_name;
  // A name with an extension is a mistyped file name, and is not sent to the hub.
  if (std::filesystem::exists(checkpoint) ||
      !RE2::FullMatch(checkpoint, R"((?:hf[-_]hub:|https://huggingface\.co/)?(\w[\w.-]*/[\w-]+)/?)",
                      &repository_name))
    return FindWeightFile(checkpoint);
  const std::vector<HubFileRequest> requests = {{.names = {"config.json"}},
                                                {.names = {std::from_range, kWeightFileNames}}};
  ABSL_ASSIGN_OR_RETURN(const Path directory, FetchModel(repository_name, requests));
  return FindWeightFile(directory);
}

}  // namespace

absl::Status RunImportHistAugCommand(const ImportHistAugArgs& args) {
  ABSL_RETURN_IF_ERROR(ValidateModelExtension(args.output_path));
  ABSL_ASSIGN_OR_RETURN(const Path weights_path,
                        AnnotateStatus(args.checkpoint, ResolveCheckpoint(args.checkpoint)));
  ABSL_ASSIGN_OR_RETURN(const OutputWriter writer,
                        OutputWriter::LockFile(args.output_path, {.overwrite = args.overwrite,
                                                                  .input_paths = {weights_path}}));
  ABSL_ASSIGN_OR_RETURN(const ModelFile model,
                        histaug::ImportCheckpoint(weights_path, args.options));
  // The conversion is deterministic, so the writer recognises an earlier result by its bytes.
  ABSL_RETURN_IF_ERROR(writer.Write(args.output_path, /*origin=*/{},
                                    [&](const Path& path) { return WriteModelFile(model, path); }));
  std::cout << "wrote " << args.output_path.string() << '\n';
  for (const char* key : {"provenance", "width", "encoder", "transforms", "order", "license"})
    PrintField(key, model.GetMetadata(key));
  if (model.GetMetadata("encoder").empty()) {
    std::cerr << "warning: the checkpoint names no encoder, so the model accepts any bag of its "
                 "width; pass --encoder NAME\n";
  }
  return absl::OkStatus();
}

}  // namespace slideaug
