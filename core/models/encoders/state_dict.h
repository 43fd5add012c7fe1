#pragma once

#include <map>
#include <set>
#include <span>
#include <string>

#include "core/base/files.h"
#include "core/base/stored_array.h"
#include "core/runtime/aten.h"

namespace slideaug {

// The weights of a network, under timm's names. It records which tensors were read: an unread
// tensor indicates an unsupported variant, whose features would otherwise be silently wrong.
class StateDict {
 public:
  // Opens a .safetensors file or a file from torch.save.
  static absl::StatusOr<StateDict> Open(const Path& path);

  struct RenamingRule {
    const char* pattern;  // In RE2's syntax, as is the replacement.
    const char* replacement;
  };

  // Applies each rule in turn to its first match in each name. Throws if two names become equal.
  void RenameTensors(std::span<const RenamingRule> rules);

  // Removes the tensors whose names, after the prefix, start with `name_start`.
  void RemoveTensors(const std::string& name_start);

  // Returns whether a tensor name ends in `marker_name`. If so, the prefix of that name, such as
  // "module.", is implied in all later lookups.
  absl::StatusOr<bool> DetectPrefix(const std::string& marker_name);

  bool HasTensor(const std::string& name) const { return arrays_.contains(prefix_ + name); }

  // Returns the tensor as float32. Throws if it is missing or contains a non-finite value.
  at::Tensor ReadTensor(const std::string& name);

  // Fails if a tensor was not read, except for those of a classifier head or a pooler.
  absl::Status ValidateAllTensorsRead() const;

 private:
  std::map<std::string, StoredArray> arrays_;
  std::string prefix_;
  std::set<std::string> read_names_;
};

}  // namespace slideaug
