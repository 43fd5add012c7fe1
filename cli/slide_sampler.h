#pragma once

#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "cli/existing_bags.h"

namespace slideaug {

// Some of a slide's tiles, encoded with views.
struct SlideSample {
  Path path;               // A bag.
  Path existing_bag_path;  // Empty without existing bags.
  // The elements of a model's `training_bags` by which the leakage check recognises the slide.
  std::vector<std::string> fingerprints;
};

// Fails if a flag that applies only to sampling was given. See GivenFlags::RejectFlags.
absl::Status RejectSamplingFlags(const SamplingArgs& args, const GivenFlags& given_flags,
                                 std::string_view condition);

// Encodes a seeded random sample of the tiles of slides or tile directories.
class SlideSampler {
 public:
  // Finds the inputs and their existing bags, and loads no encoder. If `bag_paths` is not empty, it
  // replaces the bags under `args.existing_bags_path`.
  static absl::StatusOr<SlideSampler> Create(SamplingArgs args,
                                             std::span<const Path> bag_paths = {});

  // Empty unless the existing bags record it.
  const std::string& recorded_encoder_name() const { return existing_.encoder_name; }

  // Identifies the inputs and the settings without encoding a tile.
  absl::StatusOr<std::string> ComputeSourceDigest() const;

  // Encodes a few tiles, and fails unless they reproduce the existing bags, which are required.
  // Returns the distance that is the unit of relative errors.
  absl::StatusOr<double> CheckFeatures() const;

  // Calls CheckFeatures if there are existing bags, then writes one bag per input to `directory`.
  // Keeps the bags of an interrupted run, and replaces any others.
  absl::StatusOr<std::vector<SlideSample>> ExtractSamples(const Path& directory) const;

 private:
  // Returns the paths of the bags.
  absl::StatusOr<std::vector<Path>> ExtractTiles(std::span<const TileInput> inputs,
                                                 int64_t tiles_per_slide,
                                                 std::vector<std::string> view_names,
                                                 const Path& directory, std::ostream& log) const;
  // Adds the fingerprints of the existing bags, and fails if a sample is far from its bag.
  absl::Status CompareWithExistingBags(std::span<SlideSample> samples,
                                       double control_distance) const;

  SamplingArgs args_;      // With all defaults resolved.
  ExistingBags existing_;  // Without existing bags, only `inputs` is set.
};

}  // namespace slideaug
