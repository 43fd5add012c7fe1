#pragma once

#include <string>
#include <utility>

#include "core/base/output_writer.h"

namespace slideaug {

// The file in pt_files from which CLAM trains. It is derived from a bag, so a lost copy is restored
// without encoding. All methods do nothing if the path of the copy is empty.
class ClamCopy {
 public:
  // `command_digest` identifies the settings and the name of the input. `writer` must outlive this
  // object.
  ClamCopy(Path path, Path bag_path, std::string command_digest, const OutputWriter& writer)
      : path_(std::move(path)),
        bag_path_(std::move(bag_path)),
        command_digest_(std::move(command_digest)),
        writer_(writer) {}

  // Fails if a file other than a copy of the bag is at the path, unless --overwrite is set.
  absl::Status ValidateReplaceable() const;

  // Call before replacing the bag, so that an interruption cannot leave a copy of the old bag.
  absl::Status RemoveFile() const;

  absl::Status WriteIfOutdated() const;

 private:
  bool HasFeaturesOfBag() const;

  Path path_;
  Path bag_path_;
  std::string command_digest_;
  const OutputWriter& writer_;
};

}  // namespace slideaug
