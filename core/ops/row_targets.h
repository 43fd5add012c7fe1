#pragma once

// Limits the Highway targets of the row kernels, to bound their compile time: AVX-512 with and
// without VNNI, AVX2, and the baseline. Include it before any Highway header.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
