#pragma once

#include <span>

#include "core/transforms/pixels/pixel_math.h"

namespace slideaug {

// Separates haematoxylin, eosin and DAB as scikit-image does, scales and shifts each stain, and
// recombines them (Tellez et al., 2018).
struct StainJitter {
  // `shift` is in natural-log optical density.
  static StainJitter FromScaleAndShift(std::span<const float, 3> scale,
                                       std::span<const float, 3> shift);

  SLIDEAUG_HOST_DEVICE Float3 MapLevels(Float3 levels) const {
    const Float3 stains = (unmixing * levels.Map<ComputeLogTransmittance>()).Map<ClampStain>();
    return (remixing * stains + offset).Map<ComputeLevel>();
  }

  // The lower limit is scikit-image's, and only a level of 0 reaches it.
  static SLIDEAUG_HOST_DEVICE float ComputeLogTransmittance(float level) {
    return ComputeLog2(SelectMax(level * (1.F / 255), 1e-6F));
  }
  static SLIDEAUG_HOST_DEVICE float ClampStain(float stain) { return SelectMax(stain, 0.F); }
  static SLIDEAUG_HOST_DEVICE float ComputeLevel(float log_transmittance) {
    return rintf(255 * ComputeExp2(ClampToRange(log_transmittance, -100.F, 0.F)));
  }

  // Map base-2 logarithms of transmittance to stain concentrations, and back.
  Matrix3<float> unmixing, remixing;
  Float3 offset;
};

}  // namespace slideaug
