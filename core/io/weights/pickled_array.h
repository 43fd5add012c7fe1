#pragma once

// The pickle representations of PyTorch tensors and NumPy arrays.

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "core/base/stored_array.h"
#include "core/io/weights/pickle.h"

namespace slideaug {

// A reference to a tensor's storage, which torch.save writes outside the pickle under `key`.
struct StorageRef {
  std::string key;
  DType dtype = DType::kFloat32;
};

struct PickledArray {
  ArrayLayout layout;
  std::string storage_key;   // Set for a tensor.
  RandomAccessReader bytes;  // Set for a NumPy array, whose data is inside the pickle.
};

// Maps the dotted path (through dicts and lists) of each tensor and NumPy array to its node index.
// An array at the root has the empty path.
std::map<std::string, int> FindArrayNodes(const Pickle& pickle);

absl::StatusOr<PickledArray> ParsePickledArray(const Pickle& pickle, int node_index);

// The node must be of kind kPersistent.
absl::StatusOr<StorageRef> ParseStorageRef(const Pickle& pickle, int node_index);

// Replaces the contents of a node with `array`. A NumPy array remains a NumPy array. Any other node
// becomes a CPU tensor, whose data the caller must store under `storage_key`.
absl::Status ReplacePickledArray(Pickle& pickle, int node_index, const StoredArray& array,
                                 const std::string& storage_key);

}  // namespace slideaug
