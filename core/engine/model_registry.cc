#include "core/engine/model_registry.h"

#include <array>
#include <ranges>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/api/encoder_names.h"
#include "core/api/encoder_table.h"
#include "core/base/status.h"
#include "core/models/model_factory.h"
#include "core/models/style/style_model.h"

namespace slideaug {

absl::StatusOr<ModelRegistry> ModelRegistry::Load(const EngineOptions& options,
                                                  DeviceExecutor& executor) {
  ModelRegistry registry;
  const auto load_model = [&](const auto& source) {
    return registry.AddModel(CreateModel({source, options.precision}, executor));
  };
  for (const Path& path : options.model_paths) ABSL_RETURN_IF_ERROR(load_model(path));
  for (const EncoderConfig& config : options.encoders) ABSL_RETURN_IF_ERROR(load_model(config));
  if (registry.ListModels(ModelKind::kStyle).empty() && !options.default_style_model_path.empty()) {
    ABSL_RETURN_IF_ERROR(load_model(options.default_style_model_path));
  }
  ABSL_RETURN_IF_ERROR(registry.LoadStyles(options));
  return registry;
}

absl::Status ModelRegistry::AddModel(absl::StatusOr<std::unique_ptr<Model>> model) {
  ABSL_RETURN_IF_ERROR(model.status());
  const std::string name = (*model)->GetInfo().name;
  if (models_.try_emplace(name, *std::move(model)).second) return absl::OkStatus();
  return MakeInvalidArgumentError("model names must be unique; got two models named '", name, "'");
}

absl::Status ModelRegistry::LoadStyles(const EngineOptions& options) {
  const bool use_default = options.styles_path.empty();
  const Path& path = use_default ? options.default_styles_path : options.styles_path;
  if (path.empty()) return absl::OkStatus();
  const auto models = models_ | std::views::values |
                      std::views::transform(&std::unique_ptr<Model>::get) |
                      std::ranges::to<std::vector>();
  absl::Status status = StyleModel::AttachStyles(
      models, path, {.thread_count = options.thread_count}, skipped_style_errors_);
  // The default bank is optional, so it may match no model.
  if (use_default && absl::IsFailedPrecondition(status)) return absl::OkStatus();
  return status;
}

std::vector<const Model*> ModelRegistry::ListModels(ModelKind kind) const {
  std::vector<const Model*> models;
  for (const auto& [name, model] : models_) {
    if (model->GetInfo().kind == kind) models.push_back(model.get());
  }
  return models;
}

absl::StatusOr<const Model*> ModelRegistry::FindModel(const std::string& name,
                                                      ModelKind kind) const {
  const std::vector<const Model*> candidates = ListModels(kind);
  if (name.empty() && candidates.size() == 1) return candidates[0];
  auto found = models_.find(name);
  if (found == models_.end() && kind == ModelKind::kEncoder) {
    found = models_.find(ResolveHubName(name));
    if (const EncoderEntry* entry = FindEncoderEntry(name);
        found == models_.end() && entry != nullptr)
      found = models_.find(std::string(entry->name));
  }
  if (found != models_.end() && found->second->GetInfo().kind == kind) return found->second.get();

  const std::string_view kind_name =
      std::array{"denoiser", "style model", "patch encoder"}.at(std::to_underlying(kind));
  const auto append_name = [](std::string* text, const Model* model) {
    text->append(model->GetInfo().name);
  };
  const std::string available = absl::StrCat(
      "available ", kind_name,
      "s: ", candidates.empty() ? "none" : absl::StrJoin(candidates, ", ", append_name));
  if (name.empty()) {
    return MakeInvalidArgumentError("a model name is required unless there is exactly one ",
                                    kind_name, "; ", available);
  }
  if (found != models_.end())
    return MakeInvalidArgumentError("model '", name, "' is not a ", kind_name, "; ", available);
  return absl::NotFoundError(
      absl::StrCat("no model is named '", name.substr(0, 200), "'; ", available));
}

absl::StatusOr<const Model*> ModelRegistry::FindWhiteningModel(const std::string& name) const {
  ABSL_ASSIGN_OR_RETURN(const Model* model, FindModel(name, ModelKind::kDenoiser));
  if (model->GetWhitening() != nullptr) return model;
  return absl::FailedPreconditionError(absl::StrCat(
      "model '", model->GetInfo().name,
      "' has no whitening; run train-denoiser with --reference-bags, or on bags that have views"));
}

}  // namespace slideaug
