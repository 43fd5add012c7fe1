#pragma once

#include <cstdint>

namespace slideaug {

// Each field is 1 if that side of a row holds NaN or infinity, and otherwise 0. Threads that share
// a row only store 1, so they need no atomic operation.
struct RowFaults {
  uint8_t input, output;
};

}  // namespace slideaug
