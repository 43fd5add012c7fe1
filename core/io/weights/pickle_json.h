#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/io/weights/pickle.h"

namespace slideaug {

// Converts the value at `key` of the root dict: scalars, sequences, dicts with text keys, and
// OmegaConf's containers. Any other object becomes null, as does a missing key.
absl::StatusOr<nlohmann::json> ConvertPickleEntryToJson(const Pickle& pickle, std::string_view key);

}  // namespace slideaug
