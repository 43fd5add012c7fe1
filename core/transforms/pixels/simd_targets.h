#pragma once

// Include this before any Highway header. It limits the x86 targets to AVX-512, AVX2 and the
// baseline, because the other ones would add compile time and no speed.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
