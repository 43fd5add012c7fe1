#include "core/models/encoders/source.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/io/weights/weight_file.h"
#include "core/models/encoders/config_files.h"
#include "core/models/encoders/hub.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

constexpr int kMinInputSize = 16;
constexpr int kMaxInputSize = 1024;

// `entry` may be null.
bool UsesModelConfig(const EncoderEntry* entry) {
  return entry == nullptr || entry->format == EncoderFormat::kTransformers ||
         (entry->format == EncoderFormat::kStateDict && !entry->preprocessing);
}

absl::Status ValidateEntrySource(const ParsedEncoderName& name) {
  if (name.entry == nullptr) return absl::OkStatus();
  if (name.entry->format == EncoderFormat::kProgram && GetExtension(name.path) != ".pt2") {
    return absl::UnimplementedError(
        absl::StrCat("the architecture of ", name.canonical_name,
                     " is not built in; save the model with torch.export.save and pass --encoder ",
                     name.canonical_name, "=FILE.pt2"));
  }
  if (name.path.empty() && name.repository.empty()) {
    return MakeInvalidArgumentError("the weights of ", name.canonical_name,
                                    " are not on Hugging Face; download them and pass --encoder ",
                                    name.canonical_name, "=FILE");
  }
  return absl::OkStatus();
}

absl::StatusOr<Path> FetchModelFiles(const ParsedEncoderName& name) {
  std::vector<HubFileRequest> requests;
  if (UsesModelConfig(name.entry)) {
    // The configuration is validated first, because the weights can be gigabytes.
    requests.push_back({.names = {kModelConfigFileName}});
    const absl::StatusOr<Path> directory = FetchModel(name.repository, requests);
    if (!directory.ok() && name.entry == nullptr && !absl::IsUnavailable(directory.status())) {
      return absl::Status(directory.status().code(),
                          absl::StrCat(directory.status().message(),
                                       "; `slideaug encoders` lists the known names"));
    }
    ABSL_RETURN_IF_ERROR(directory.status());
    EncoderSource source{.entry = name.entry};
    ABSL_RETURN_IF_ERROR(ReadModelConfig(*directory / kModelConfigFileName, source));
    if (source.is_transformers_model && name.entry == nullptr)
      requests.push_back({.names = {kPreprocessorConfigFileName}, .is_optional = true});
  }
  requests.push_back({.names = GetWeightFileNames(name.entry)});
  return FetchModel(name.repository, requests);
}

absl::StatusOr<Path> ResolveWeightsPath(const ParsedEncoderName& name) {
  Path path = name.path;
  if (path.empty()) {
    ABSL_ASSIGN_OR_RETURN(path, FetchModelFiles(name));
  }
  return FindWeightFile(path, GetWeightFileNames(name.entry));
}

absl::Status ReadConfigFiles(EncoderSource& source) {
  if (!UsesModelConfig(source.entry) ||
      (source.entry != nullptr && source.IsProgram() && source.entry->preprocessing))
    return absl::OkStatus();
  const Path directory = source.weights_path.parent_path();
  if (fs::exists(directory / kModelConfigFileName)) {
    ABSL_RETURN_IF_ERROR(ReadModelConfig(directory / kModelConfigFileName, source));
  }
  if (source.entry != nullptr && source.entry->format == EncoderFormat::kTransformers &&
      !source.is_transformers_model) {
    return MakeInvalidArgumentError(source.entry->name, " needs the config.json of ",
                                    source.entry->repository, " in the directory of its weights");
  }
  if (source.is_transformers_model && source.entry == nullptr &&
      fs::exists(directory / kPreprocessorConfigFileName))
    return ReadPreprocessorConfig(directory / kPreprocessorConfigFileName, source.input);
  return absl::OkStatus();
}

void ApplyEntry(const EncoderEntry& entry, EncoderSource& source) {
  source.name = entry.name;
  source.output = entry.output;
  if (entry.head_count > 0) source.transformer.head_count = entry.head_count;
  InputSpec& input = source.input;
  input.reference = InputSpec::Reference::kTorchvision;
  if (!entry.preprocessing) return;
  input.input_size = entry.preprocessing->input_size;
  input.resize_size = entry.preprocessing->resize_size;
  input.bicubic = entry.preprocessing->filter == EncoderPreprocessing::Filter::kBicubic;
  input.SetNormalization(entry.preprocessing->normalization);
}

void ApplyOverrides(const EncoderConfig& config, InputSpec& input) {
  if (config.input_size > 0 && config.input_size != input.input_size) {
    input.input_size = config.input_size;
    // As in Trident, a square tile is not cropped at another input size.
    if (input.resize_size > 0) input.resize_size = config.input_size;
  }
  if (!config.mean.empty()) {
    input.mean = config.mean;
    input.stddev = config.stddev;
  }
}

absl::Status ValidateInputSpec(const InputSpec& input) {
  if (input.input_size < kMinInputSize || input.input_size > kMaxInputSize) {
    return MakeInvalidArgumentError("the input size must be in [", kMinInputSize, ", ",
                                    kMaxInputSize, "]; got ", input.input_size);
  }
  if (input.resize_size != 0 &&
      (input.resize_size < input.input_size || input.resize_size > 2 * input.input_size)) {
    return MakeInvalidArgumentError("the size before the crop must be in [", input.input_size, ", ",
                                    2 * input.input_size, "]; got ", input.resize_size);
  }
  if (input.mean.empty() && input.stddev.empty()) return absl::OkStatus();
  if (input.mean.size() != 3 || input.stddev.size() != 3 || std::ranges::max(input.mean) > 1 ||
      std::ranges::min(input.stddev) <= 0) {
    return MakeInvalidArgumentError(
        "mean and std must be three numbers each, for RGB values in [0, 1], with std > 0; got mean "
        "(",
        absl::StrJoin(input.mean, ", "), ") and std (", absl::StrJoin(input.stddev, ", "), ")");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<EncoderSource> EncoderSource::Resolve(const EncoderConfig& config) {
  ABSL_ASSIGN_OR_RETURN(const ParsedEncoderName name, ParseEncoderName(config.name));
  ABSL_RETURN_IF_ERROR(ValidateEntrySource(name));
  EncoderSource source{.name = name.canonical_name, .entry = name.entry, .notice = name.notice};
  ABSL_ASSIGN_OR_RETURN(source.weights_path, ResolveWeightsPath(name));
  ABSL_RETURN_IF_ERROR(ReadConfigFiles(source));
  if (source.entry == nullptr && source.has_gigapath_architecture && !name.is_generic &&
      !source.IsProgram()) {
    source.entry = FindEncoderEntry("gigapath");
    source.notice = DescribeRecognizedCopy(config.name, *source.entry);
  }
  if (source.entry != nullptr) ApplyEntry(*source.entry, source);
  ApplyOverrides(config, source.input);
  ABSL_RETURN_IF_ERROR(ValidateInputSpec(source.input));
  return source;
}

}  // namespace slideaug
