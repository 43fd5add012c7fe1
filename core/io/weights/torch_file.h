#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/files.h"
#include "core/base/stored_array.h"
#include "core/io/weights/pickle.h"

namespace slideaug {

// A file written by torch.save, in the zip or the legacy format. LibTorch's reader rejects state
// dicts, legacy files and tensors saved from CUDA.
class TorchFile {
 public:
  static absl::StatusOr<TorchFile> Open(const Path& path);

  // Writes a file that contains a single tensor.
  static absl::Status SaveTensor(const StoredArray& array, const Path& path);

  const Pickle& pickle() const { return pickle_; }

  // Returns the dotted names of the tensors and NumPy arrays. A top-level array is named "".
  std::vector<std::string> ListArrayNames() const;

  // OpenArray reads the elements on demand; ReadArray loads them into memory.
  absl::StatusOr<StoredArray> OpenArray(const std::string& name) const;
  absl::StatusOr<Array> ReadArray(const std::string& name) const;

  // Writes a copy of this file in which only the array `name` is replaced.
  absl::Status SaveWithReplacedArray(const std::string& name, const StoredArray& array,
                                     const Path& path) const;

 private:
  absl::Status ParseZipFormat(const Path& path);
  absl::Status ParseLegacyFormat(const Path& path);
  absl::StatusOr<int> FindArrayNode(const std::string& name) const;

  Pickle pickle_;
  std::map<std::string, int> array_node_indices_;
  std::function<absl::StatusOr<RandomAccessReader>(const std::string& key)> open_storage_;
};

}  // namespace slideaug
