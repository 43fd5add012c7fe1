#include "client/command_line/error_collector.h"

#include <string>

namespace slideaug {

void ErrorCollector::AddStatus(const absl::Status& status) {
  if (!status.ok()) errors_.push_back(status);
}

absl::Status ErrorCollector::GetCombinedStatus() const {
  if (errors_.empty()) return absl::OkStatus();
  if (errors_.size() == 1) return errors_[0];
  std::string message = absl::StrCat(errors_.size(), " files were skipped:");
  for (const absl::Status& error : errors_) absl::StrAppend(&message, "\n  ", error.message());
  return {errors_[0].code(), message};
}

}  // namespace slideaug
