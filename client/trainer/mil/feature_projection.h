#pragma once

#include <span>
#include <vector>

#include "client/trainer/cohort/cohort.h"
#include "client/trainer/experiment/experiment.h"
#include "client/trainer/mil/bag_augmentation.h"
#include "client/trainer/mil/bag_store.h"
#include "client/trainer/report/report.h"
#include "core/base/status.h"

namespace slideaug::trainer {

// Projects a sample of the first fold's training rows to 2D. Returns one series for the original
// features, one for the stored views and one for each method that uses a denoiser. The axes are
// the first two principal components of the original features and stored views. Returns an empty
// vector if there are only original features.
absl::StatusOr<std::vector<PlotSeries>> ProjectFeatures(
    const ExperimentOptions& options, const Cohort& cohort, const BagStore& store,
    std::span<const BagAugmentation> augmentations);

}  // namespace slideaug::trainer
