// Abseil's and gRPC's libraries are not instrumented, so ThreadSanitizer cannot see their
// happens-before edges. Each definition here interposes a library function: it reports the edge to
// the sanitizer and calls the library's definition.

#ifdef __SANITIZE_THREAD__

#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpcpp/support/server_callback.h>
#include <sanitizer/tsan_interface.h>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

extern "C" void AnnotateIgnoreReadsBegin(const char* file, int line);
extern "C" void AnnotateIgnoreReadsEnd(const char* file, int line);

namespace {

// Annotates a call that releases or acquires a mutex; either argument may be null. Reads are
// ignored during the call because Abseil evaluates the conditions of other waiters.
class ScopedMutexAnnotation {
 public:
  ScopedMutexAnnotation(void* released_mutex, void* acquired_mutex)
      : acquired_mutex_(acquired_mutex) {
    if (released_mutex != nullptr) __tsan_release(released_mutex);
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  }
  ~ScopedMutexAnnotation() {
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    if (acquired_mutex_ != nullptr) __tsan_acquire(acquired_mutex_);
  }

 private:
  void* acquired_mutex_;
};

// Returns the library's definition of the calling function.
template <typename Function>
[[gnu::noinline]] Function* FindNextDefinition() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

using Timeout = absl::synchronization_internal::KernelTimeout;

}  // namespace

// Abseil's header calls Dtor only under a sanitizer, so the library does not define it.
void absl::Mutex::Dtor() {}

void absl::Mutex::lock() {
  static auto* const library_function = FindNextDefinition<void(Mutex*)>();
  const ScopedMutexAnnotation annotation(nullptr, this);
  library_function(this);
}

void absl::Mutex::unlock() {
  static auto* const library_function = FindNextDefinition<void(Mutex*)>();
  const ScopedMutexAnnotation annotation(this, nullptr);
  library_function(this);
}

bool absl::Mutex::LockWhenCommon(const Condition& condition, Timeout timeout, bool write) {
  static auto* const library_function =
      FindNextDefinition<bool(Mutex*, const Condition&, Timeout, bool)>();
  const ScopedMutexAnnotation annotation(nullptr, this);
  return library_function(this, condition, timeout, write);
}

bool absl::Mutex::AwaitCommon(const Condition& condition, Timeout timeout) {
  static auto* const library_function =
      FindNextDefinition<bool(Mutex*, const Condition&, Timeout)>();
  const ScopedMutexAnnotation annotation(this, this);
  return library_function(this, condition, timeout);
}

bool absl::CondVar::WaitCommon(Mutex* mutex, Timeout timeout) {
  static auto* const library_function = FindNextDefinition<bool(CondVar*, Mutex*, Timeout)>();
  const ScopedMutexAnnotation annotation(mutex, mutex);
  return library_function(this, mutex, timeout);
}

// An operation may complete on a different thread from the one that started it.
grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t op_count,
                                      void* tag, void* reserved) {
  static auto* const library_function = FindNextDefinition<decltype(grpc_call_start_batch)>();
  __tsan_release(tag);
  return library_function(call, ops, op_count, tag, reserved);
}

struct grpc_cq_completion;

void grpc_cq_end_op(grpc_completion_queue* queue, void* tag, absl::Status error,
                    void (*done)(void*, grpc_cq_completion*), void* argument,
                    grpc_cq_completion* storage, bool internal) {
  static auto* const library_function = FindNextDefinition<decltype(grpc_cq_end_op)>();
  __tsan_acquire(tag);
  library_function(queue, tag, std::move(error), done, argument, storage, internal);
}

// A call ends when callbacks_outstanding_ reaches zero. For a cancelled call, the last decrement is
// in the uninstrumented library.
void grpc::internal::ServerCallbackCall::ScheduleOnDone(bool inline_ondone) {
  static auto* const library_function = FindNextDefinition<void(ServerCallbackCall*, bool)>();
  __tsan_acquire(&callbacks_outstanding_);
  library_function(this, inline_ondone);
}

#endif
