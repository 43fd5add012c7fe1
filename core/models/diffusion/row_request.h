#pragma once

#include <cstdint>
#include <memory>

#include "core/models/diffusion/bag_sample.h"
#include "core/models/diffusion/condition_sampler.h"
#include "core/models/diffusion/fused_denoiser.h"
#include "core/models/diffusion/schedule.h"

namespace slideaug {

// What the chunks of one request share.
struct RowRequest {
  Schedule schedule;
  DType dtype = DType::kFloat32;
  int64_t width = 0;
  uint64_t random_key = 0;
  ConditionSampler condition_sampler;
  FusedRequest fused;                 // Set if the network has a fused pass.
  std::unique_ptr<BagSample> sample;  // Null if the distribution is not checked.
};

}  // namespace slideaug
