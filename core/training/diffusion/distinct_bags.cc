#include "core/training/diffusion/distinct_bags.h"

#include <utility>

#include "core/base/parallel.h"
#include "core/runtime/device.h"

namespace slideaug {

absl::StatusOr<std::vector<IdentifiedBag>> SelectDistinctBags(std::span<const Path> bag_paths,
                                                              const TrainingOptions& options) {
  std::vector<IdentifiedBag> bags(bag_paths.size());
  const auto identify_bag = [&](int64_t bag_index) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(bag_paths[bag_index]));
    ABSL_ASSIGN_OR_RETURN(BagIdentity identity, ComputeBagIdentity(bag));
    bags[bag_index] = {.path = bag_paths[bag_index],
                       .identity = std::move(identity),
                       .version = bag.source_version,
                       .view_count = std::ssize(bag.views),
                       .element_bytes = Info(bag.features.dtype).size};
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(
      ParallelFor(std::ssize(bags), ResolveThreadCount(options.thread_count), identify_bag));

  std::vector<IdentifiedBag> distinct_bags;
  BagIndex index;
  for (IdentifiedBag& bag : bags) {
    const std::vector<int> copy_indices = index.FindCopies(bag.identity);
    if (copy_indices.empty()) {
      index.Add(bag.identity.fingerprint);
      distinct_bags.push_back(std::move(bag));
      continue;
    }
    IdentifiedBag& kept_bag = distinct_bags[copy_indices[0]];
    if (std::pair(bag.view_count, bag.element_bytes) >
        std::pair(kept_bag.view_count, kept_bag.element_bytes))
      std::swap(bag, kept_bag);
    options.on_note(absl::StrCat(bag.path.string(), ": skipped, because it is a duplicate of ",
                                 kept_bag.path.string(), "\n"));
  }
  return distinct_bags;
}

}  // namespace slideaug
