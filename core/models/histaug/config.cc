#include "core/models/histaug/config.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "core/base/status.h"
#include "core/io/weights/pickle_json.h"
#include "core/io/weights/torch_file.h"

namespace slideaug::histaug {
namespace {

using nlohmann::json;

constexpr int64_t kMaxConfigBytes = 1 << 20;

struct FoundationModel {
  std::string_view config_name;        // In a training configuration.
  std::string_view repository_suffix;  // After "histaug-". Empty if no model is published.
  std::string_view encoder;
  int64_t width;
};

constexpr auto kFoundationModels = std::to_array<FoundationModel>({
    {"UNI", "uni", "uni_v1", 1024},
    {"UNI-2H", "", "uni_v2", 1536},
    {"CONCH", "conch", "conch_v1", 512},
    {"CONCH_V1_5", "conch_v15", "conch_v15", 768},
    {"VIRCHOW2", "virchow2", "virchow2", 2560},
    {"H-OPTIMUS-1", "hoptimus1", "hoptimus1", 1536},
});

// The JSON pointers to the parts of one kind of configuration.
struct Layout {
  const char* model;
  const char* transforms;
  const char* foundation_model;
};

constexpr auto kLayouts = std::to_array<Layout>({
    // Lightning's hyperparameters.
    {"/model", "/transforms/parameters", "/foundation_model/name"},
    // config_used.json.
    {"/Model", "/Data/Transforms/parameters", "/Foundation_model/name"},
    // Hugging Face's config.json, which names no encoder.
    {"", "/transforms/parameters", nullptr},
});

absl::StatusOr<TransformSetting> ParseSetting(const std::string& name, const json& value) {
  return TransformSetting::FromText(
      value.is_array() && value.size() == 2
          ? absl::StrCat(name, "=", value[0].dump(), "..", value[1].dump())
          : absl::StrCat(name, "@p=", value.is_structured() ? value.type_name() : value.dump()));
}

// Throws if a value has the wrong type.
absl::StatusOr<std::optional<Config>> ParseConfig(const json& root, const std::string& source) {
  const auto layout = std::ranges::find_if(kLayouts, [&](const Layout& candidate) {
    return root.contains(json::json_pointer(candidate.model)) &&
           root.contains(json::json_pointer(candidate.transforms));
  });
  if (layout == kLayouts.end()) return std::nullopt;
  const json& model = root.at(json::json_pointer(layout->model));
  if (const auto activation = model.value("final_activation", "Identity");
      activation != "Identity") {
    return MakeInvalidArgumentError(
        "final_activation must be Identity, as in the published models; got ", activation);
  }
  Config config{.source = source, .is_published = model.value("model_type", "") == "histaug"};
  for (const char* name : {"input_dim", "chunk_size", "depth", "num_heads"}) {
    if (model.contains(name)) config.sizes[name] = model.at(name).get<int64_t>();
  }
  for (const auto& [name, value] : root.at(json::json_pointer(layout->transforms)).items()) {
    ABSL_ASSIGN_OR_RETURN(config.settings.emplace_back(), ParseSetting(name, value));
  }
  if (layout->foundation_model != nullptr) {
    config.encoder = root.value(json::json_pointer(layout->foundation_model), "");
    const auto known = std::ranges::find(kFoundationModels, absl::AsciiStrToUpper(config.encoder),
                                         &FoundationModel::config_name);
    if (known != kFoundationModels.end()) config.encoder = known->encoder;
  }
  return config;
}

absl::StatusOr<std::optional<Config>> ReadConfigFile(const Path& path) {
  const auto read_config = [&]() -> absl::StatusOr<std::optional<Config>> {
    ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 0, kMaxConfigBytes));
    const json root = json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (root.is_discarded()) {
      return MakeInvalidArgumentError(
          "the configuration must be valid JSON: config.json, or the config_used.json that "
          "training writes beside its checkpoint");
    }
    return ParseConfig(root, path.filename());
  };
  return AnnotateStatus(path.string(),
                        ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, read_config));
}

absl::StatusOr<std::optional<Config>> ReadHyperparameters(const Path& checkpoint_path) {
  ABSL_ASSIGN_OR_RETURN(const TorchFile file, TorchFile::Open(checkpoint_path));
  ABSL_ASSIGN_OR_RETURN(const json root,
                        ConvertPickleEntryToJson(file.pickle(), "hyper_parameters"));
  return AnnotateStatus("hyper_parameters",
                        ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, [&] {
                          return ParseConfig(root, "the hyperparameters in the checkpoint");
                        }));
}

}  // namespace

absl::StatusOr<std::optional<Config>> Config::Find(const Path& weights_path,
                                                   const Path& config_path) {
  std::optional<Config> config;
  if (!config_path.empty()) {
    ABSL_ASSIGN_OR_RETURN(config, ReadConfigFile(config_path));
    if (config) return config;
    return MakeInvalidArgumentError(config_path.string(),
                                    ": not a HistAug configuration: it has neither "
                                    "transforms.parameters nor Data.Transforms.parameters");
  }
  if (GetExtension(weights_path) != ".safetensors") {
    ABSL_ASSIGN_OR_RETURN(config, ReadHyperparameters(weights_path));
  }
  for (const char* file_name : {"config.json", "config_used.json"}) {
    if (const Path path = weights_path.parent_path() / file_name;
        !config && std::filesystem::exists(path)) {
      ABSL_ASSIGN_OR_RETURN(config, ReadConfigFile(path));
    }
  }
  return config;
}

std::string FindPublishedEncoder(const std::string& name, int64_t width) {
  std::string suffix;
  if (!RE2::PartialMatch(name, R"(.*histaug-(\w+))", &suffix)) return "";
  const auto model =
      std::ranges::find(kFoundationModels, suffix, &FoundationModel::repository_suffix);
  return std::string(model != kFoundationModels.end() && model->width == width ? model->encoder
                                                                               : "");
}

}  // namespace slideaug::histaug
