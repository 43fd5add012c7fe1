#include "core/transforms/stain/hed.h"

#include <numbers>

namespace slideaug {

StainJitter StainJitter::FromScaleAndShift(std::span<const float, 3> scale,
                                           std::span<const float, 3> shift) {
  // Each row is the optical density vector of one stain (Ruifrok and Johnston, 2001).
  constexpr Matrix3<float> kStains{
      {0.65F, 0.70F, 0.29F}, {0.07F, 0.99F, 0.11F}, {0.27F, 0.57F, 0.78F}};
  const Matrix3<float> cofactors = kStains.ComputeCofactors();
  const float factor = -1 / kStains.x.Dot(cofactors.x);
  const Matrix3<float> mixing{{kStains.x.x, kStains.y.x, kStains.z.x},
                              {kStains.x.y, kStains.y.y, kStains.z.y},
                              {kStains.x.z, kStains.y.z, kStains.z.z}};
  const Float3 gains{-scale[0], -scale[1], -scale[2]};
  return {.unmixing = {cofactors.x * factor, cofactors.y * factor, cofactors.z * factor},
          .remixing = {mixing.x * gains, mixing.y * gains, mixing.z * gains},
          .offset = mixing * Float3{shift[0], shift[1], shift[2]} * -std::numbers::log2e_v<float>};
}

}  // namespace slideaug
