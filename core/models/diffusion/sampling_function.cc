#include "core/models/diffusion/sampling_function.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace slideaug {

absl::StatusOr<std::vector<View>> ReadModelViews(const ModelFile& file) {
  const std::vector<std::string> names =
      absl::StrSplit(file.GetMetadata("views"), ' ', absl::SkipEmpty());
  return FindViews(names);
}

void WriteModelViews(std::span<const View> views, ModelFile& file) {
  if (!views.empty()) file.metadata["views"] = absl::StrJoin(ViewNames(views), " ");
}

}  // namespace slideaug
