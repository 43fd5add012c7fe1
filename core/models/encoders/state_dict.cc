#include "core/models/encoders/state_dict.h"

#include <re2/re2.h>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/io/weights/weight_file.h"
#include "core/runtime/tensors.h"

namespace slideaug {

absl::StatusOr<StateDict> StateDict::Open(const Path& path) {
  StateDict state_dict;
  ABSL_ASSIGN_OR_RETURN(state_dict.arrays_, OpenWeightArrays(path));
  return state_dict;
}

void StateDict::RenameTensors(std::span<const RenamingRule> rules) {
  for (const RenamingRule& rule : rules) {
    const RE2 pattern(rule.pattern);
    std::map<std::string, StoredArray> renamed_arrays;
    for (auto& [name, array] : arrays_) {
      std::string new_name = name;
      RE2::Replace(&new_name, pattern, rule.replacement);
      const bool is_unique = renamed_arrays.try_emplace(new_name, std::move(array)).second;
      TORCH_CHECK(is_unique, "the file has two tensors for '", new_name, "'");
    }
    arrays_ = std::move(renamed_arrays);
  }
}

void StateDict::RemoveTensors(const std::string& name_start) {
  std::erase_if(arrays_,
                [&](const auto& item) { return item.first.starts_with(prefix_ + name_start); });
}

absl::StatusOr<bool> StateDict::DetectPrefix(const std::string& marker_name) {
  std::vector<std::string> prefixes;
  for (const auto& [name, array] : arrays_) {
    if (name == marker_name || name.ends_with("." + marker_name))
      prefixes.push_back(name.substr(0, name.size() - marker_name.size()));
  }
  if (prefixes.size() > 1) {
    return MakeInvalidArgumentError("the file must contain one network; got ", prefixes.size(),
                                    " with the prefixes '", absl::StrJoin(prefixes, "', '"),
                                    "'; save only one of them");
  }
  if (!prefixes.empty()) prefix_ = prefixes[0];
  return !prefixes.empty();
}

at::Tensor StateDict::ReadTensor(const std::string& name) {
  TORCH_CHECK(HasTensor(name), "tensor '", name,
              "' is missing; export this model as a .pt2 program");
  read_names_.insert(prefix_ + name);
  return LoadTensor(name, arrays_.at(prefix_ + name)).value();
}

absl::Status StateDict::ValidateAllTensorsRead() const {
  const RE2 ignored_name_pattern(
      R"((fc|head|classifier|pooler)\..*|mask_token|position_ids|.*\.num_batches_tracked)");
  for (const auto& [name, array] : arrays_) {
    if (name.starts_with(prefix_) && !read_names_.contains(name) &&
        !RE2::FullMatch(name.substr(prefix_.size()), ignored_name_pattern)) {
      return MakeInvalidArgumentError(
          "tensor '", name,
          "' belongs to an unsupported architecture variant; export this model as a .pt2 program");
    }
  }
  return absl::OkStatus();
}

}  // namespace slideaug
