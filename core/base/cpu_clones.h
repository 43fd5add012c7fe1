#pragma once

// The dynamic loader resolves target clones before ThreadSanitizer's runtime is initialised, so
// they are disabled in that build.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define SLIDEAUG_CPU_CLONES \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define SLIDEAUG_CPU_CLONES
#endif
