#pragma once

#include "core/base/stored_array.h"

// Bags in CSV: an optional header, such as DSMIL's 0,1,2,..., and one row of numbers per tile.

namespace slideaug {

// Distinguishes a bag, even a malformed one, from another table, such as a label table.
bool IsCsvBag(const Path& path);

// Returns a float32 array. A non-numeric field is reported when its row is read.
absl::StatusOr<StoredArray> ParseCsvBag(const RandomAccessReader& file);

// Copies the header, delimiter and other columns of `source_path`. Writes DSMIL's format if
// `source_path` is empty.
absl::Status WriteCsvBag(const StoredArray& array, const Path& source_path, const Path& path);

}  // namespace slideaug
