#pragma once

#include <iostream>
#include <utility>
#include <vector>

#include "core/base/files.h"
#include "core/base/status.h"

namespace slideaug {

// Prints the skipped files of `listing` on standard error, and returns its other files.
inline absl::StatusOr<std::vector<Path>> ReportSkippedFiles(absl::StatusOr<FileListing> listing) {
  ABSL_RETURN_IF_ERROR(listing.status());
  std::cerr << listing->DescribeSkippedFiles();
  return std::move(listing->paths);
}

}  // namespace slideaug
