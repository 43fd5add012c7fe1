#pragma once

#include <functional>
#include <mutex>

namespace slideaug {

// Runs a function once: on destruction, or before SIGINT, SIGTERM, SIGHUP or SIGPIPE terminates the
// process. A signal that the process ignores or handles itself is left alone.
class ExitCleanup {
 public:
  // After a signal, `cleanup` runs on a separate thread while the other threads continue.
  explicit ExitCleanup(std::function<void()> cleanup);
  ExitCleanup(const ExitCleanup&) = delete;
  ExitCleanup& operator=(const ExitCleanup&) = delete;
  ~ExitCleanup();

  // No cleanup runs while the returned lock is held. Like the constructor and the destructor, this
  // never returns once the process has started to terminate.
  static std::unique_lock<std::mutex> DeferCleanups();

 private:
  std::function<void()> cleanup_;
};

}  // namespace slideaug
