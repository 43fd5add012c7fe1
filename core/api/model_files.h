#pragma once

#include <array>
#include <string_view>

namespace slideaug {

// The files in a directory of models that are loaded.
inline constexpr std::array<std::string_view, 1> kModelExtensions = {".safetensors"};

// An installation has these in share/slideaug.
inline constexpr std::string_view kBundledStyleModelName = "strap.safetensors";
inline constexpr std::string_view kBundledStyleBankName = "paintings.styles";

}  // namespace slideaug
