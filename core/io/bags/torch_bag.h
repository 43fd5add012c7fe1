#pragma once

#include "core/io/bags/bag.h"

// Bags written by torch.save, including the AugDiff and Slideflow conventions.

namespace slideaug {

absl::StatusOr<Bag> ReadTorchBag(const Path& path, ExternalFileAccess external_access);

// Preserves the structure of `bag.source_path` if it is set.
absl::Status WriteTorchBag(const Bag& bag, const Path& path);

// Returns whether `path` has the name of one of Slideflow's sidecar files.
bool IsSidecarFile(const Path& path);

// Copies the Slideflow sidecar files of the source bag, if any, next to the destination bag.
absl::Status CopySidecarFiles(const Path& source_path, const Path& destination_path);

}  // namespace slideaug
