#pragma once

#include <cstdint>

namespace slideaug {

// `dividend` must not be negative, and `divisor` must be positive.
constexpr int64_t DivideRoundingUp(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

}  // namespace slideaug
