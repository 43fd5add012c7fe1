#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/time/clock.h"

namespace indicators {
class ProgressBar;
}

namespace slideaug {

// Reports progress on standard error: a progress bar on a terminal, otherwise one line every ten
// seconds. Not thread-safe.
class ProgressReporter {
 public:
  // `item_label` is a plural noun phrase, such as "bags".
  ProgressReporter(std::string item_label, int64_t total_count);
  ~ProgressReporter();

  // Prints "<completed_count>/<total_count> <item_label><suffix>". Output is rate-limited.
  void ReportProgress(int64_t completed_count, const std::string& suffix = "");

 private:
  std::string item_label_;
  int64_t total_count_;
  absl::Time last_report_time_ = absl::Now();
  std::unique_ptr<indicators::ProgressBar> progress_bar_;
};

}  // namespace slideaug
