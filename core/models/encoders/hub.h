#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/files.h"

namespace slideaug {

struct HubFileRequest {
  std::vector<std::string_view> names;  // Alternatives, in order of preference.
  bool is_optional = false;
};

// Returns a directory that contains the requested files of one commit of a Hugging Face model. The
// directory is in huggingface_hub's cache, and cached files need no network access. Processes may
// call it concurrently. The manual lists the environment variables that apply.
absl::StatusOr<Path> FetchModel(const std::string& repository_name,
                                std::span<const HubFileRequest> requests);

}  // namespace slideaug
