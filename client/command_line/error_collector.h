#pragma once

#include <vector>

#include "core/base/status.h"

namespace slideaug {

// Collects per-file errors, so that a command can process its remaining files and report all
// errors at the end. Not thread-safe.
class ErrorCollector {
 public:
  // Ignores an OK status. The message of `status` must name the file.
  void AddStatus(const absl::Status& status);

  // Returns OK if no error was added. Otherwise the result lists every message and has the code of
  // the first error.
  absl::Status GetCombinedStatus() const;

 private:
  std::vector<absl::Status> errors_;
};

}  // namespace slideaug
