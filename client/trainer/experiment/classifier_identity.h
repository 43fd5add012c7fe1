#pragma once

#include <functional>
#include <string>

#include "core/io/weights/model_file.h"
#include "core/runtime/tensors.h"

namespace slideaug::trainer {

// Identifies everything that determines the weights and class names of one classifier.
struct ClassifierIdentity {
  void AddToMetadata(ModelFile& model) const;

  // Returns whether `model` was trained on the same data with the same settings.
  bool Matches(const ModelFile& model) const;

  // Returns false for a model of 0.3.0, whose fingerprint covers only a sample of its data.
  static bool HasDigest(const ModelFile& model);

  std::string digest;
  std::string v1_fingerprint;
  std::string classes;  // A JSON array.
  // Optional. Returns the tensors that the model stores as statistics of its training data.
  std::function<TensorMap()> compute_statistics;
};

}  // namespace slideaug::trainer
