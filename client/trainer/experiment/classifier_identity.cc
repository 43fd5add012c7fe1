#include "client/trainer/experiment/classifier_identity.h"

#include <ATen/ops/allclose.h>

#include <algorithm>

#include "core/runtime/aten.h"

namespace slideaug::trainer {

namespace {

constexpr const char* kDigestKey = "input_identity";

}  // namespace

void ClassifierIdentity::AddToMetadata(ModelFile& model) const {
  model.metadata.insert(
      {{kDigestKey, digest}, {"fingerprint", v1_fingerprint}, {"classes", classes}});
}

bool ClassifierIdentity::HasDigest(const ModelFile& model) {
  return model.metadata.contains(kDigestKey);
}

bool ClassifierIdentity::Matches(const ModelFile& model) const {
  if (HasDigest(model)) return model.GetMetadata(kDigestKey) == digest;
  if (model.GetMetadata("fingerprint") != v1_fingerprint || model.GetMetadata("classes") != classes)
    return false;
  if (!compute_statistics) return true;
  // The statistics depend on every training row, and so reveal changes that the fingerprint misses.
  const TensorMap stored_tensors = ToTensors(model.tensors).value_or(TensorMap());
  return std::ranges::all_of(compute_statistics(), [&](const auto& entry) {
    const auto& [name, expected] = entry;
    const auto it = stored_tensors.find(name);
    return it != stored_tensors.end() && it->second.sizes() == expected.sizes() &&
           at::allclose(it->second, expected, /*rtol=*/1e-6, /*atol=*/1e-12);
  });
}

}  // namespace slideaug::trainer
