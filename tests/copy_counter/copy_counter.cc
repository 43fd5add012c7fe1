// Under LD_PRELOAD, counts the bytes that memcpy and memmove copy in all libraries of a process,
// and prints the total to standard error at exit.

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstdio>

namespace {

constinit std::atomic<uint64_t> copied_byte_count = 0;

void* CopyAndCount(void* destination, const void* source, size_t byte_count) {
  using MoveFunction = void* (*)(void*, const void*, size_t);
  static const auto real_memmove = reinterpret_cast<MoveFunction>(dlsym(RTLD_NEXT, "memmove"));
  copied_byte_count.fetch_add(byte_count, std::memory_order_relaxed);
  return real_memmove(destination, source, byte_count);
}

[[gnu::destructor]] void PrintTotal() {
  std::fprintf(stderr, "copied bytes: %lu\n", copied_byte_count.load());
}

}  // namespace

extern "C" void* memcpy(void* destination, const void* source, size_t byte_count) {
  return CopyAndCount(destination, source, byte_count);
}

extern "C" void* memmove(void* destination, const void* source, size_t byte_count) {
  return CopyAndCount(destination, source, byte_count);
}
