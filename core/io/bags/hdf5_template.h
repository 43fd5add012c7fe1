#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/bags/bag.h"

// A template is an HDF5 bag whose features have a shape, a type and attributes, but no values. With
// it, a client reproduces the layout of a bag that only the server can read.

namespace slideaug {

struct Hdf5Template {
  std::string bytes;
  // The objects of the root group that are too large, or that contain a link or a reference.
  std::vector<std::string> omitted_objects;
};

// `bag` was read from an HDF5 file, and no other file is opened. Of each dataset that has one entry
// for each row, the template has the entries at `row_indices`. Errors include the path.
absl::StatusOr<Hdf5Template> CreateHdf5Template(const Bag& bag,
                                                std::span<const int64_t> row_indices);

// Not atomic.
absl::Status WriteBagFromTemplate(std::string_view template_bytes, const StoredArray& features,
                                  const Path& path);

}  // namespace slideaug
