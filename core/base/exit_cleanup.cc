#include "core/base/exit_cleanup.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <set>
#include <thread>
#include <utility>

#include "absl/base/no_destructor.h"

namespace slideaug {
namespace {

std::mutex mutex;  // Guards GetCleanups().
sem_t signal_semaphore;
std::atomic<int> received_signal = 0;
// The process that has the cleanup thread. A forked child inherits the handler but not the thread.
std::atomic<pid_t> cleanup_process_id = 0;

std::set<const std::function<void()>*>& GetCleanups() {
  static absl::NoDestructor<std::set<const std::function<void()>*>> cleanups;
  return *cleanups;
}

// Terminates by the signal itself, so that a calling shell script stops too.
[[noreturn]] void TerminateBySignal(int signal_number) {
  std::signal(signal_number, SIG_DFL);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, signal_number);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  raise(signal_number);
  _exit(128 + signal_number);  // The kernel ignores the default action for process 1.
}

// Cleanups are not async-signal-safe, so the handler only wakes the cleanup thread.
void HandleSignal(int signal_number) {
  if (getpid() != cleanup_process_id) TerminateBySignal(signal_number);
  const int saved_errno = errno;
  received_signal = signal_number;
  sem_post(&signal_semaphore);
  errno = saved_errno;
}

void RunCleanupsAfterSignal() {
  while (sem_wait(&signal_semaphore) != 0) continue;
  const std::scoped_lock lock(mutex);
  for (const std::function<void()>* cleanup : GetCleanups()) (*cleanup)();
  TerminateBySignal(received_signal);
}

void InstallSignalHandlers() {
  GetCleanups().clear();  // Any entries belong to the parent process.
  sem_init(&signal_semaphore, 0, 0);
  std::thread(RunCleanupsAfterSignal).detach();
  cleanup_process_id = getpid();
  for (const int signal_number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    struct sigaction action{};
    if (sigaction(signal_number, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = HandleSignal;
    action.sa_flags = SA_RESTART;
    sigaction(signal_number, &action, nullptr);
  }
}

}  // namespace

ExitCleanup::ExitCleanup(std::function<void()> cleanup) : cleanup_(std::move(cleanup)) {
  const std::scoped_lock lock(mutex);
  if (cleanup_process_id != getpid()) InstallSignalHandlers();
  GetCleanups().insert(&cleanup_);
}

ExitCleanup::~ExitCleanup() {
  const std::scoped_lock lock(mutex);
  if (GetCleanups().erase(&cleanup_) > 0) cleanup_();
}

std::unique_lock<std::mutex> ExitCleanup::DeferCleanups() { return std::unique_lock(mutex); }

}  // namespace slideaug
