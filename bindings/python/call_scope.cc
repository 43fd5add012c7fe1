#include "bindings/python/call_scope.h"

#include <pthread.h>

#include "absl/cleanup/cleanup.h"
#include "core/io/images/transforms.h"

namespace slideaug {
namespace {

namespace nb = nanobind;

// Calls share it, and a fork takes it exclusively. Its holders never wait for the GIL, which the
// forking thread has.
constexpr pthread_rwlock_t kUnlockedForkLock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t fork_lock = kUnlockedForkLock;
bool is_forked_child = false;

}  // namespace

void InstallForkHandlers() {
  // Initialises OpenMP first. Handlers run in reverse order of registration before a fork, and
  // OpenMP's takes a lock that a running call may need.
  GetCurrentThreadParallelism();
  pthread_atfork([] { pthread_rwlock_wrlock(&fork_lock); },
                 [] { pthread_rwlock_unlock(&fork_lock); },
                 [] {
                   fork_lock = kUnlockedForkLock;  // The parent's waiting threads are gone.
                   is_forked_child = true;
                 });
}

void RaiseError(const absl::Status& status) {
  const std::optional<absl::Duration> retry_delay = GetRetryDelay(status);
  const nb::object error_type = nb::module_::import_("slideaug._errors").attr("Error");
  // The message may quote a path or a name that is not UTF-8.
  const nb::bytes message(status.message().data(), status.message().size());
  const nb::object error = error_type.attr("of")(
      status.raw_code(), message.attr("decode")("utf-8", "replace"),
      retry_delay ? nb::cast(absl::ToDoubleSeconds(*retry_delay)) : nb::none());
  PyErr_SetObject(error_type.ptr(), error.ptr());
  throw nb::python_error();
}

CallScope::CallScope() {
  pthread_rwlock_rdlock(&fork_lock);
  if (is_forked_child) DisableImageThreadPool();  // OpenCV uses OpenMP with its own thread count.
}

CallScope::~CallScope() { pthread_rwlock_unlock(&fork_lock); }

int CallScope::ChooseThreadCount(int requested_count) {
  if (is_forked_child) return 1;
  return requested_count > 0 ? requested_count : GetCurrentThreadParallelism();
}

absl::Status CallScope::CheckCancellation(std::exception_ptr& error) {
  pthread_rwlock_unlock(&fork_lock);
  const absl::Cleanup lock_again = [] { pthread_rwlock_rdlock(&fork_lock); };
  const nb::gil_scoped_acquire gil;
  try {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    nb::module_::import_("slideaug._engine").attr("raise_if_cancelled")();
    return absl::OkStatus();
  } catch (const nb::python_error&) {
    error = std::current_exception();
    return absl::CancelledError();
  }
}

}  // namespace slideaug
