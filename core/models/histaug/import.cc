#include "core/models/histaug/import.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/io/tables/bag_sites.h"
#include "core/io/weights/weight_file.h"
#include "core/models/diffusion/denoiser.h"
#include "core/models/histaug/config.h"
#include "core/models/histaug/training_slides.h"
#include "core/models/histaug/weights.h"

namespace slideaug::histaug {
namespace {

constexpr std::string_view kMarkerTensorName = "chunk_pos_embeddings_buffer";
constexpr std::string_view kLicense =
    "HistAug (Boutaj et al., ICCV 2025) is published under CC BY 4.0, which requires credit to its "
    "authors; the terms of the encoder also apply";

// Returns the network's tensors, without the prefix of the module that wraps it. A training
// checkpoint also holds the encoder and the optimiser's state, which are not read.
absl::StatusOr<TensorMap> ReadNetworkTensors(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const auto arrays, OpenWeightArrays(path));
  std::vector<std::string> prefixes;
  for (const auto& [name, array] : arrays) {
    if (name.ends_with(kMarkerTensorName))
      prefixes.push_back(name.substr(0, name.size() - kMarkerTensorName.size()));
  }
  if (prefixes.size() != 1) {
    return MakeInvalidArgumentError(
        "not a HistAug checkpoint: expected one tensor whose name ends in ", kMarkerTensorName,
        "; got ", prefixes.size(), " among ", arrays.size(), " tensors");
  }
  TensorMap tensors;
  for (const auto& [full_name, array] : arrays) {
    if (!full_name.starts_with(prefixes[0])) continue;
    const std::string name = full_name.substr(prefixes[0].size());
    if (name.starts_with("features_embed.")) continue;  // The network never calls this layer.
    ABSL_ASSIGN_OR_RETURN(tensors[name], LoadTensor(full_name, array));
  }
  return tensors;
}

// Returns a setting for each transformation that the network has an embedding for.
absl::StatusOr<std::vector<TransformSetting>> SelectSettings(const TensorMap& tensors,
                                                             const std::optional<Config>& config) {
  std::vector<TransformSetting> settings;
  for (const TransformInfo& info : ListTransforms()) {
    if (!ExtractByPrefix(tensors, absl::StrCat("transform_embeddings.", info.name, ".")).empty())
      settings.push_back(TransformSetting::GetPublished(info));
  }
  if (!config) return settings;
  const auto format_names = [](const std::vector<TransformSetting>& list) {
    return absl::StrJoin(list, ",", [](std::string* text, const TransformSetting& setting) {
      text->append(setting.info.name);
    });
  };
  if (format_names(config->settings) == format_names(settings)) return config->settings;
  return MakeInvalidArgumentError("the weights have the transformations ", format_names(settings),
                                  "; got '", format_names(config->settings), "' in ",
                                  config->source, "; pass the matching file as --config");
}

absl::Status OverrideSettings(std::span<const std::string> texts,
                              std::vector<TransformSetting>& settings) {
  std::set<std::string_view> names;
  for (const std::string& text : texts) {
    ABSL_ASSIGN_OR_RETURN(const TransformSetting replacement, TransformSetting::FromText(text));
    const std::string_view name = replacement.info.name;
    const auto setting = std::ranges::find_if(
        settings, [&](const TransformSetting& candidate) { return candidate.info.name == name; });
    if (setting == settings.end())
      return MakeInvalidArgumentError("the network was not trained with ", name);
    if (!names.insert(name).second) return MakeInvalidArgumentError(name, " is listed twice");
    *setting = replacement;
  }
  return absl::OkStatus();
}

absl::Status ValidateSizes(const Config& config, const Weights& weights) {
  const std::map<std::string, int64_t> actual_sizes = {{"input_dim", weights.input_scale.numel()},
                                                       {"chunk_size", weights.token_count},
                                                       {"depth", std::ssize(weights.blocks)},
                                                       {"num_heads", weights.head_count}};
  for (const auto& [name, size] : config.sizes) {
    if (size == actual_sizes.at(name)) continue;
    return MakeInvalidArgumentError("the weights have ", name, " ", actual_sizes.at(name), "; got ",
                                    size, " in ", config.source,
                                    "; pass the matching file as --config");
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelFile> ConvertToModelFile(const Path& weights_path,
                                             const ImportOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ReadNetworkTensors(weights_path));
  ABSL_ASSIGN_OR_RETURN(const std::optional<Config> config,
                        Config::Find(weights_path, options.config_path));
  ABSL_ASSIGN_OR_RETURN(std::vector<TransformSetting> settings, SelectSettings(tensors, config));
  ABSL_RETURN_IF_ERROR(
      AnnotateStatus("--transforms", OverrideSettings(options.transforms, settings)));
  ABSL_ASSIGN_OR_RETURN(const TransformSampler sampler,
                        TransformSampler::Create(std::move(settings), options.order));

  ABSL_ASSIGN_OR_RETURN(TensorMap model_tensors, EstimateStandardization(tensors));
  const int64_t width = model_tensors.at("mean").numel();
  model_tensors.merge(AddNamePrefix(tensors, kTensorPrefix));
  ModelFile file{
      .metadata = {{"kind", std::string(Denoiser::kKind)},
                   {"architecture", std::string(kArchitecture)},
                   {"width", absl::StrCat(width)},
                   {"strength", "1"},
                   {"license", std::string(kLicense)},
                   {"provenance",
                    absl::StrCat("imported from ", weights_path.filename().string(), " with ",
                                 config ? config->source
                                        : "the published configuration, because the "
                                          "checkpoint has none")}},
      .tensors = ToArrays(model_tensors)};
  sampler.WriteMetadata(file);
  ABSL_ASSIGN_OR_RETURN(const Weights weights, Weights::FromFile(file));
  if (config) {
    ABSL_RETURN_IF_ERROR(ValidateSizes(*config, weights));
  }
  if (!options.order.empty() && !weights.positions.any().item<bool>()) {
    return MakeInvalidArgumentError(
        "--order must be unset, because the network has no embedding of the order");
  }

  for (const std::string& encoder :
       {options.encoder, config ? config->encoder : "",
        FindPublishedEncoder(std::filesystem::absolute(weights_path), width)}) {
    if (!encoder.empty()) file.metadata.emplace("encoder", encoder);  // The first takes precedence.
  }
  if (!options.training_slides_path.empty()) {
    ABSL_ASSIGN_OR_RETURN(file.metadata["training_bags"],
                          ReadTrainingFingerprints(options.training_slides_path));
  } else if (config && config->is_published && options.config_path.empty()) {
    // The published models were trained on slides of TCGA-BLCA, TCGA-BRCA and TCGA-LUSC.
    file.metadata["training_bags"] = kAnyTcgaPatientFingerprint;
  }
  return file;
}

}  // namespace

absl::StatusOr<ModelFile> ImportCheckpoint(const Path& weights_path, const ImportOptions& options) {
  return AnnotateStatus(weights_path.string(),
                        ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, [&] {
                          return ConvertToModelFile(weights_path, options);
                        }));
}

}  // namespace slideaug::histaug
