#pragma once

#include <map>
#include <string>

#include "core/base/stored_array.h"

namespace slideaug {

struct Safetensors {
  std::map<std::string, std::string> metadata;
  std::map<std::string, StoredArray> tensors;
};

// Propagates the JSON parser's exceptions.
absl::StatusOr<Safetensors> ParseSafetensors(const RandomAccessReader& file);

}  // namespace slideaug
