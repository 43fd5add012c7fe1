#pragma once

#include "client/cpp/client.h"
#include "client/trainer/cohort/cohort.h"
#include "client/trainer/mil/bag_store.h"
#include "core/base/status.h"

namespace slideaug::trainer {

// Fails if `denoiser` was trained on a bag or a slide of one of the fold's test patients, or if it
// does not record its training bags. The training bags of a site model include its reference bags.
absl::Status ValidateNoDenoiserLeakage(const v1::ModelInfo& denoiser, const Cohort& cohort,
                                       const BagStore& store, int fold_index);

// Fails if copies of a bag, in any format or precision, are in different partitions of a fold.
absl::Status ValidateNoDuplicateBags(const Cohort& cohort, const BagStore& store);

}  // namespace slideaug::trainer
