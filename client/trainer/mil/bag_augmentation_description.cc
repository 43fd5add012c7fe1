// The members of BagAugmentation that define a method for the readers of the report.

#include <algorithm>
#include <ranges>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/trainer/experiment/description.h"
#include "client/trainer/mil/bag_augmentation.h"
#include "client/trainer/tables/splits.h"

namespace slideaug::trainer {

namespace {

void DescribeDenoiser(const RemoteDenoiser& denoiser, MethodDescription& description) {
  const v1::ModelInfo& model = denoiser.info();
  const BagOptions& options = denoiser.options();
  const double strength = options.strength.value_or(model.strength());
  if (model.architecture() == "site") {
    description.AddPart(
        "random feature shifts",
        absl::StrCat("In every epoch, a random offset is added to ",
                     denoiser.ShiftsWholeBags() ? "all tile features of each training slide"
                                                : "the features of each training tile",
                     ". A fitted model draws the offset, at strength ", strength,
                     ", to imitate systematic differences such as those between hospitals."));
    return;
  }
  description.AddPart(
      "generated features",
      absl::StrCat("In every epoch, a generative model of the type \"", model.architecture(),
                   "\" replaces the features of each training tile with a random variation, at "
                   "strength ",
                   strength, "."));
  const std::string views =
      options.views.empty() ? absl::StrJoin(model.views(), ", ") : FormatViews(options.views);
  const std::string_view unit = options.view_per_row ? "tile" : "slide";
  if (!views.empty()) {
    description.AddSentences(
        absl::StrCat("For each ", unit, ", it imitates one of these views: ", views, "."));
  } else if (model.architecture() == "histaug") {
    description.AddSentences(
        absl::StrCat("For each ", unit, ", it imitates a random sequence of image alterations."));
  }
}

}  // namespace

std::string BagAugmentation::FormatSampledViews() const {
  if (!spec_.views.empty()) return FormatViews(spec_.views);
  std::set<View> views;
  for (const Fold& fold : cohort_->folds) {
    for (const int sample_index : fold[kTraining])
      views.insert_range(store_->summary(sample_index).views);
  }
  return "original, " + FormatViews(std::vector(std::from_range, views));
}

void BagAugmentation::DescribeLocalStep(MethodDescription& description) const {
  switch (kind_) {
    case Kind::kNone: return;
    case Kind::kNoise:
      return description.AddPart(
          "Gaussian noise",
          absl::StrCat("Random Gaussian noise is added to the features of the training tiles. Its "
                       "standard deviation is ",
                       amount_, " times that of each feature."));
    case Kind::kDropout:
      return description.AddPart(
          "tile dropout", absl::StrCat("In every epoch, a random ", 100 * amount_,
                                       "% of the tiles of each training slide are omitted."));
    case Kind::kMixup:
      return description.AddPart(
          "mixing of two slides",
          absl::StrCat("The tile features and the outcome of each training slide are blended with "
                       "those of a random training slide, which has a random weight of up to ",
                       amount_, "."));
    case Kind::kPseudoBags:
      return description.AddPart(
          "splitting of slides",
          absl::StrCat("The tiles of each training slide are split at random into ", amount_,
                       " bags, each with the slide's outcome."));
    case Kind::kStoredViews:
      return description.AddPart(
          "features of altered images",
          absl::StrCat("In every epoch, each training tile takes the stored features of a random "
                       "one of these views: ",
                       FormatSampledViews(), "."));
  }
}

MethodDescription BagAugmentation::DescribeFold(int fold_index) const {
  MethodDescription description;
  DescribeLocalStep(description);
  if (UsesDenoiser(fold_index)) DescribeDenoiser(folds_[fold_index].denoiser, description);
  if (!GetWhitening(fold_index).empty()) {
    const bool is_site_model = folds_[fold_index].denoiser.info().architecture() == "site";
    description.AddPart(
        "whitening",
        absl::StrCat("In training and in testing, a fixed linear map (a whitening) attenuates the "
                     "directions in which features differ between ",
                     is_site_model ? "the hospitals of a reference cohort." : "views of a tile."));
  }
  std::vector<std::string> averaged_versions;
  if (!averaging_.stored_views.empty()) {
    averaged_versions.push_back(
        absl::StrCat("its stored views (",
                     FormatViews(std::vector(std::from_range, averaging_.stored_views)), ")"));
  }
  if (averaging_.draw_count > 0)
    averaged_versions.push_back(absl::StrCat(averaging_.draw_count, " generated variations"));
  if (description.parts.empty() && averaged_versions.empty())
    description.AddPart("no augmentation", "The classifier is trained on the original features.");
  if (averaged_versions.empty()) {
    description.AddSentences("Test slides are not augmented.");
  } else {
    description.AddPart(
        "averaged predictions",
        absl::StrCat("The prediction for a test slide is the mean over the original slide and ",
                     absl::StrJoin(averaged_versions, " and "), "."));
  }
  return description;
}

MethodDescription BagAugmentation::DescribeMethod() const {
  // A server may have another kind of model for each fold.
  std::vector<MethodDescription> folds;
  for (int fold_index = 0; fold_index < std::max<int>(1, folds_.size()); ++fold_index)
    folds.push_back(DescribeFold(fold_index));
  MethodDescription description = folds[0];
  if (std::ranges::count(folds, folds[0].definition, &MethodDescription::definition) <
      std::ssize(folds)) {
    description = {.parts = {"differs between folds"}};
    for (const auto& [fold_index, fold] : std::views::enumerate(folds))
      description.AddSentences(absl::StrCat("Fold ", fold_index, ": ", fold.definition));
  }
  description.name = spec_.text;
  for (const auto& [fold_index, fold] : std::views::enumerate(folds_)) {
    if (!fold.augments_bags && fold.whitening.empty() && averaging_.draw_count == 0) continue;
    description.models.push_back(
        DescribeServedModel(fold.denoiser.info(), absl::StrCat(spec_.text, ", fold ", fold_index)));
  }
  return description;
}

}  // namespace slideaug::trainer
