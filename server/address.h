#pragma once

#include <string>
#include <string_view>

#include "core/base/status.h"

namespace slideaug {

// Checks that `address` is HOST:PORT, or unix:PATH with no server listening on PATH. Unless
// `allow_public` is set, HOST must be a loopback address; `remedy` is appended to that error.
absl::Status ValidateListenAddress(const std::string& address, bool allow_public,
                                   std::string_view remedy);

// Returns `address` with its port, which may be 0, replaced by `bound_port`. A Unix socket address
// is returned unchanged.
std::string ReplacePort(const std::string& address, int bound_port);

}  // namespace slideaug
