#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/base/random_access_reader.h"

namespace slideaug {

// What entry names are relative to. torch.save puts all entries in one directory of any name.
enum class ZipRoot : uint8_t { kTopLevelDirectory, kArchive };

// Reads zip archives, such as those of torch.save and numpy.savez. Reads fail once the file has
// changed. Thread-safe.
class ZipReader {
 public:
  static absl::StatusOr<ZipReader> Open(const Path& path,
                                        ZipRoot root = ZipRoot::kTopLevelDirectory);

  bool HasEntry(const std::string& name) const;
  // Verifies the entry's checksum. A compressed entry is decompressed into memory, so it is limited
  // to 64 MiB or the size of the archive, whichever is larger.
  absl::StatusOr<RandomAccessReader> OpenEntry(const std::string& name) const;

 private:
  struct Archive;

  std::shared_ptr<Archive> archive_;
  std::string directory_prefix_;
};

// Writes uncompressed entries under a single top-level directory.
absl::Status WriteZip(const Path& path, const std::map<std::string, RandomAccessReader>& entries);

}  // namespace slideaug
