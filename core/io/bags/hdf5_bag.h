#pragma once

#include "core/io/bags/bag.h"

namespace slideaug {

// Returns whether `path` is a readable HDF5 file with coordinates and without features.
bool IsCoordsFile(const Path& path);

// The functions below propagate HighFive's exceptions, which ReadBag and WriteBag convert.

absl::StatusOr<Bag> ReadHdf5Bag(const Path& path, ExternalFileAccess external_access);

// Copies `bag.source_path` and replaces its features, which must have the same shape. Without a
// source, writes a new file in CLAM's layout.
absl::Status WriteHdf5Bag(const Bag& bag, const Path& path);

}  // namespace slideaug
