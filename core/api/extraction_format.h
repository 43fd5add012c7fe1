#pragma once

#include <cstdint>

namespace slideaug {

// The program whose conventions an extracted bag follows where they conflict. See docs/formats.md.
enum class ExtractionFormat : uint8_t { kTrident, kClam, kStamp };

}  // namespace slideaug
