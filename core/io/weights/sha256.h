#pragma once

#include <string>
#include <string_view>

#include "core/base/random_access_reader.h"

namespace slideaug {

// These return the digest in lower-case hexadecimal.
std::string ComputeSha256(std::string_view bytes);
absl::StatusOr<std::string> ComputeSha256(const RandomAccessReader& input);

}  // namespace slideaug
