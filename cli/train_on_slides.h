#pragma once

#include <span>

#include "cli/commands.h"
#include "cli/slide_sampler.h"

// `train-denoiser` for an input of slides or tile directories.

namespace slideaug {

// A directory with both bags and slides is read as bags, unless a flag applies only to slides.
// Images beside bags are thumbnails, not tiles.
bool HasTileInput(const TrainDenoiserArgs& args);

// Returns `args.sampling` with the views, seed, device and flags that it shares with training.
SamplingArgs GetSamplingArgs(const TrainDenoiserArgs& args);

// Trains on `samples` instead of `args.input_path`.
absl::Status TrainDenoiserOnSamples(TrainDenoiserArgs args, const SlideSampler& sampler,
                                    std::span<const SlideSample> samples);

// Keeps the samples beside the model until the model is finished.
absl::Status TrainOnSlides(TrainDenoiserArgs args);

}  // namespace slideaug
