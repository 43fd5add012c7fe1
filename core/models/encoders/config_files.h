#pragma once

#include <string_view>

#include "core/models/encoders/source.h"

// The JSON files with which timm and `transformers` describe a model.

namespace slideaug {

inline constexpr std::string_view kModelConfigFileName = "config.json";
inline constexpr std::string_view kPreprocessorConfigFileName = "preprocessor_config.json";

// Reads a config.json of either library.
absl::Status ReadModelConfig(const Path& path, EncoderSource& source);

// Reads the preprocessor_config.json of a `transformers` model.
absl::Status ReadPreprocessorConfig(const Path& path, InputSpec& input);

}  // namespace slideaug
