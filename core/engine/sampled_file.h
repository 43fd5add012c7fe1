#pragma once

#include <functional>
#include <span>
#include <stop_token>
#include <string>

#include "core/api/session.h"
#include "core/base/files.h"

namespace slideaug {

// An open bag or slide under the data root, and the rows or tiles sampled from it.
struct SampledFile {
  FileContents contents;
  std::string key;  // The request's key, or else one derived from the file.

  // Returns the rows at increasing indices, or the RGB pixels of the tile at one index. Blocks.
  // Thread-safe.
  std::function<absl::StatusOr<std::string>(std::span<const int64_t> indices)> read_items;
  int64_t item_bytes = 0;
  int64_t items_per_chunk = 1;
};

// Both block. `randomness` has a seed.
absl::StatusOr<SampledFile> OpenBagFile(const Path& path, const ServerFile& request,
                                        const Randomness& randomness);
absl::StatusOr<SampledFile> OpenSlideFile(const Path& path, const ServerFile& request,
                                          const Randomness& randomness,
                                          const std::stop_token& stop_token);

}  // namespace slideaug
