#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "core/base/random_access_reader.h"

namespace slideaug {

// Accumulates bytes in memory and spills them to an unlinked file once they exceed 2 MiB. Not
// thread-safe.
class SpooledWriter {
 public:
  // The spill file is created next to `destination_path`, whose file system must have space for the
  // data anyway. The system's temporary directory is often backed by memory.
  explicit SpooledWriter(Path destination_path) : destination_path_(std::move(destination_path)) {}

  absl::Status Append(std::string_view bytes);
  // Returns a reader over all appended bytes.
  RandomAccessReader Finish() &&;

 private:
  Path destination_path_;
  std::shared_ptr<FILE> spill_file_;
  int64_t spilled_bytes_ = 0;
  std::string buffer_;
};

}  // namespace slideaug
