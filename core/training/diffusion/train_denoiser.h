#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/api/view.h"
#include "core/base/files.h"
#include "core/io/tables/bag_sites.h"
#include "core/training/training_options.h"

namespace slideaug {

struct DenoiserConfig {
  // kAuto selects kMlp if `conditional` is set, kPaired for bags with views unless sites are given,
  // and otherwise kSite. The values are hashed into the digests of checkpoints.
  enum class Architecture : uint8_t { kAuto, kPaired, kMlp, kUNet, kSite };

  Architecture architecture = Architecture::kAuto;
  bool conditional = false;  // Conditions kMlp or kUNet on the view of each row.
  std::vector<View> views;   // Views to train on besides the original; empty means all in the bags.
  std::string encoder_name;  // If set, overrides the encoder name stored in the bags.
  bool skip_distribution_check = false;  // Accepts rows and bags that are far from all others.
  // Only for kSite, and optional: the sites of the training bags, and other cohorts' bags with
  // their sites.
  std::vector<BagSite> bag_sites;
  std::vector<BagSite> reference_sites;
  // Only for bags that are samples of slides: further elements of the model's `training_bags`,
  // which identify those slides, and a digest of the slides and settings for kSourceDigestKey.
  std::vector<std::string> source_fingerprints;
  std::string source_digest;
};

inline constexpr const char* kSourceDigestKey = "source_digest";

// Trains a denoiser and writes the weights with the lowest validation error to `model_path`. The
// report's errors are the mean squared error of the predicted noise; for kMlp, `initial_error` is
// that of the linear denoiser. For kPaired and kSite, see TrainPairedDenoiser and TrainSiteModel.
absl::StatusOr<TrainingReport> TrainDenoiser(std::span<const Path> bag_paths,
                                             const Path& model_path, const TrainingOptions& options,
                                             const DenoiserConfig& config = {});

}  // namespace slideaug
