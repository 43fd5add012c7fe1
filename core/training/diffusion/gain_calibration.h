#pragma once

#include "core/models/diffusion/denoiser.h"
#include "core/training/diffusion/training_set.h"

namespace slideaug {

// A trained denoiser moves rows towards the modes of the data, which removes about a tenth of their
// variance, so a classifier would be trained and tested on different statistics. Measures that loss
// on `dataset` and returns the Denoiser::gain that compensates for it.
at::Tensor CalibrateGain(const Denoiser& uncalibrated_denoiser, const TrainingSet& dataset,
                         c10::Device device, uint64_t seed);

}  // namespace slideaug
