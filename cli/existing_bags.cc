#include "cli/existing_bags.h"

#include <iostream>
#include <map>
#include <set>

#include "core/io/bags/bag.h"
#include "core/io/tables/file_index.h"
#include "core/io/tables/name_list.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

// A .pt file has no coordinates. CLAM writes them to h5_files beside pt_files, and Trident to
// patches beside features_ENCODER.
absl::StatusOr<Path> FindCoordsFile(const TileInput& slide, const Bag& bag) {
  if (bag.coords && !bag.has_inline_coords) return bag.source_path;
  const Path bag_directory = fs::absolute(bag.source_path).lexically_normal().parent_path();
  if (Path path = ResolveCoordsFile(slide, bag_directory.parent_path()); fs::is_regular_file(path))
    return path;
  return MakeInvalidArgumentError(
      bag.source_path.string(),
      ": the bag has no tile coordinates, and there are none in ../h5_files or ../patches; set "
      "--coords to the .h5 files that have them");
}

}  // namespace

absl::StatusOr<ExistingBags> MatchExistingBags(std::span<const TileInput> inputs,
                                               const Path& bags_root,
                                               std::span<const Path> bag_paths,
                                               const Path& coords_path) {
  const FileIndex index(bags_root, bag_paths, /*match_directories=*/false);
  // One slide and one bag that the user names are a pair, whatever their names.
  const bool is_named_pair = inputs.size() == 1 && fs::is_regular_file(bags_root);
  ExistingBags existing;
  std::set<std::string> unmatched_names;
  std::map<Path, Path> input_by_bag;
  for (TileInput input : inputs) {
    ABSL_ASSIGN_OR_RETURN(
        const std::vector<Path> matches,
        is_named_pair ? std::vector{bags_root} : index.FindFiles(input.relative_name.string()));
    if (matches.empty()) {
      unmatched_names.insert(input.relative_name);
      continue;
    }
    const Path& bag_path = matches[0];
    if (const auto [entry, is_new] = input_by_bag.emplace(bag_path, input.path); !is_new) {
      return MakeInvalidArgumentError(entry->second.string(), " and ", input.path.string(),
                                      " both match the bag ", bag_path.string(),
                                      "; rename or move one of them");
    }
    ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(bag_path));
    if (bag.row_count() == 0) continue;
    if (existing.width == 0) existing.width = bag.width();
    ABSL_RETURN_IF_ERROR(AnnotateStatus(
        bag_path.string(), ValidateFeatureCompatibility(bag.width(), bag.encoder, existing.width,
                                                        existing.encoder_name)));
    if (existing.encoder_name.empty()) existing.encoder_name = bag.encoder;
    if (input.is_slide() && coords_path.empty()) {
      ABSL_ASSIGN_OR_RETURN(input.coords_path, FindCoordsFile(input, bag));
    }
    input.infers_tile_size = true;  // The feature check detects a wrong size.
    existing.inputs.push_back(std::move(input));
    existing.bag_paths.push_back(bag_path);
  }
  if (existing.inputs.empty()) {
    return MakeInvalidArgumentError(
        "no slide has a bag with rows; a bag must have the file name of its slide; got the slide '",
        inputs[0].relative_name.string(), "' and the bag '", bag_paths[0].string(), "'");
  }
  if (!unmatched_names.empty()) {
    std::cerr << unmatched_names.size()
              << " slides are not sampled, because they match none of the " << bag_paths.size()
              << " bags in use (" << FormatNameList(unmatched_names) << ")\n";
  }
  if (const size_t count = bag_paths.size() - input_by_bag.size(); count > 0)
    std::cerr << count << " bags are not sampled, because they have no slide\n";
  return existing;
}

}  // namespace slideaug
