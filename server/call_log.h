#pragma once

#include <cstdint>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "server/call_record.h"

namespace slideaug {

// Writes one JSON line per finished call to standard error, from a background thread. If standard
// error blocks, lines are dropped and counted, so logging never delays a call. Thread-safe.
class CallLog {
 public:
  enum class Level : uint8_t { kNone, kErrors, kAll };

  explicit CallLog(Level level);

  // Flushes the pending lines.
  ~CallLog();

  void AppendRecord(const CallRecord& record) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void RunWriterLoop() ABSL_LOCKS_EXCLUDED(mutex_);

  const Level level_;
  absl::Mutex mutex_;
  std::string pending_lines_ ABSL_GUARDED_BY(mutex_);
  int64_t dropped_line_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stop_requested_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread writer_thread_;  // Declared last, so it is joined before the state above is freed.
};

}  // namespace slideaug
