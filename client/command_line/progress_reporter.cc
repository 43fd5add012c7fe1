#include "client/command_line/progress_reporter.h"

#include <unistd.h>

#include <indicators/progress_bar.hpp>
#include <iostream>

#include "absl/strings/str_cat.h"

namespace slideaug {
namespace {

constexpr absl::Duration kTerminalReportInterval = absl::Milliseconds(200);
constexpr absl::Duration kLogReportInterval = absl::Seconds(10);

}  // namespace

ProgressReporter::ProgressReporter(std::string item_label, int64_t total_count)
    : item_label_(std::move(item_label)), total_count_(total_count) {}

ProgressReporter::~ProgressReporter() {
  if (progress_bar_ && !progress_bar_->is_completed()) progress_bar_->mark_as_completed();
}

void ProgressReporter::ReportProgress(int64_t completed_count, const std::string& suffix) {
  static const bool is_terminal = isatty(STDERR_FILENO) == 1;
  const absl::Duration interval = is_terminal ? kTerminalReportInterval : kLogReportInterval;
  // The update that completes a visible progress bar is exempt from rate limiting.
  const bool completes_bar = progress_bar_ && completed_count == total_count_;
  if (!completes_bar && absl::Now() - last_report_time_ < interval) return;
  last_report_time_ = absl::Now();
  const std::string text =
      absl::StrCat(completed_count, "/", total_count_, " ", item_label_, suffix);
  if (!is_terminal) {
    std::cerr << text << '\n';
    return;
  }
  namespace option = indicators::option;
  if (!progress_bar_) {
    progress_bar_ = std::make_unique<indicators::ProgressBar>(
        option::BarWidth(20), option::MaxProgress(total_count_), option::Stream{std::cerr});
  }
  progress_bar_->set_option(option::PostfixText(text));
  progress_bar_->set_progress(completed_count);
}

}  // namespace slideaug
