#include "server/call_log.h"

#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace slideaug {

CallLog::CallLog(Level level) : level_(level) {
  if (level != Level::kNone) writer_thread_ = std::jthread([this] { RunWriterLoop(); });
}

CallLog::~CallLog() {
  const absl::MutexLock lock(mutex_);
  stop_requested_ = true;
}

void CallLog::AppendRecord(const CallRecord& record) {
  constexpr size_t kMaxPendingBytes = 1 << 20;
  const bool failed = record.status_code != absl::StatusCode::kOk;
  if (level_ < (failed ? Level::kErrors : Level::kAll)) return;
  nlohmann::ordered_json line = {
      {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone())},
      {"level", failed ? "warning" : "info"},
      {"request_id", record.request_id},
      {"method", GetMethodName(record.kind)},
      {"code", absl::StatusCodeToString(record.status_code)},
      {"model", record.model_name},
      {"results", record.result_count},
      {"milliseconds", absl::ToInt64Milliseconds(record.total_duration)},
      {"peer", record.peer}};
  const absl::MutexLock lock(mutex_);
  if (pending_lines_.size() > kMaxPendingBytes) {
    ++dropped_line_count_;
    return;
  }
  if (dropped_line_count_ > 0) line["lines_dropped"] = std::exchange(dropped_line_count_, 0);
  absl::StrAppend(&pending_lines_,
                  line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), "\n");
}

void CallLog::RunWriterLoop() {
  const auto has_work = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return stop_requested_ || !pending_lines_.empty();
  };
  while (true) {
    std::string lines;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
      lines.swap(pending_lines_);
    }
    if (lines.empty()) return;
    std::cerr << lines;
  }
}

}  // namespace slideaug
