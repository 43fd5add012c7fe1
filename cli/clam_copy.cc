#include "cli/clam_copy.h"

#include "core/base/status.h"
#include "core/io/bags/bag_identity.h"

namespace slideaug {
namespace {

absl::StatusOr<std::string> ComputeFeaturesDigest(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(path));
  return ComputeBagDigest({.features = bag.features});
}

}  // namespace

// Recognises a copy that lost its record, as in a directory that was itself copied.
bool ClamCopy::HasFeaturesOfBag() const {
  const absl::StatusOr<std::string> digest = ComputeFeaturesDigest(path_);
  return digest.ok() && digest == ComputeFeaturesDigest(bag_path_);
}

absl::Status ClamCopy::ValidateReplaceable() const {
  if (path_.empty()) return absl::OkStatus();
  return writer_.ValidateReplaceable(path_, {.command_digest = command_digest_,
                                             .has_matching_metadata = [this](const Path& /*path*/) {
                                               return HasFeaturesOfBag();
                                             }});
}

absl::Status ClamCopy::RemoveFile() const {
  if (path_.empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(ValidateReplaceable());
  std::error_code error;
  std::filesystem::remove(path_, error);
  return error ? absl::ErrnoToStatus(error.value(), path_.string() + ": cannot be replaced")
               : absl::OkStatus();
}

absl::Status ClamCopy::WriteIfOutdated() const {
  if (path_.empty() || OutputWriter::HasRecord(path_, command_digest_) || HasFeaturesOfBag())
    return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(bag_path_));
  return writer_.Write(path_, {.command_digest = command_digest_},
                       [&](const Path& path) { return WriteBag(bag, path); });
}

}  // namespace slideaug
