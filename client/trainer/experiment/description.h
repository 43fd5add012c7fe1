#pragma once

#include <span>
#include <string>

#include "client/trainer/experiment/experiment.h"
#include "client/trainer/report/study_description.h"

namespace slideaug::trainer {

// Returns what `mil`, `study` and `tiles` have in common. The caller adds the methods, the
// classifier and its own settings.
StudyDescription DescribeExperiment(const ExperimentOptions& options, SampleKind sample_kind,
                                    std::span<const Trial> trials);

ModelDescription DescribeServedModel(const v1::ModelInfo& model, std::string usage);

}  // namespace slideaug::trainer
