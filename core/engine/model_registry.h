#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/engine/options.h"
#include "core/models/model.h"

namespace slideaug {

// The models of one device, by name. Immutable once loaded, and therefore thread-safe.
class ModelRegistry {
 public:
  // Loads the models and styles that `options` names.
  static absl::StatusOr<ModelRegistry> Load(const EngineOptions& options, DeviceExecutor& executor);

  const std::map<std::string, std::unique_ptr<Model>>& models() const { return models_; }
  // The error of each style image that was unusable.
  const std::vector<absl::Status>& skipped_style_errors() const { return skipped_style_errors_; }

  std::vector<const Model*> ListModels(ModelKind kind) const;

  // An empty `name` selects the only model of that kind.
  absl::StatusOr<const Model*> FindModel(const std::string& name, ModelKind kind) const;

  // Returns the denoiser called `name`, whose Model::GetWhitening is not null. Fails with
  // FAILED_PRECONDITION if the model has no whitening.
  absl::StatusOr<const Model*> FindWhiteningModel(const std::string& name) const;

 private:
  absl::Status AddModel(absl::StatusOr<std::unique_ptr<Model>> model);
  absl::Status LoadStyles(const EngineOptions& options);

  std::map<std::string, std::unique_ptr<Model>> models_;
  std::vector<absl::Status> skipped_style_errors_;
};

}  // namespace slideaug
