#pragma once

#include <iostream>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace slideaug {

// Omits an empty value. Escapes control characters, because file contents are untrusted and could
// contain terminal escape sequences.
inline void PrintField(std::string_view name, const absl::AlphaNum& value) {
  if (value.size() == 0) return;
  std::cout << absl::Utf8SafeCHexEscape(name) << ": " << absl::Utf8SafeCHexEscape(value.Piece())
            << '\n';
}

}  // namespace slideaug
