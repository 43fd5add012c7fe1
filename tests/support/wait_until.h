#pragma once

#include <functional>

#include "absl/time/clock.h"

namespace slideaug {

// Polls `condition` for up to 30 seconds, and returns whether it became true.
inline bool WaitUntil(const std::function<bool()>& condition) {
  for (int i = 0; i < 3000; ++i) {
    if (condition()) return true;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return false;
}

}  // namespace slideaug
