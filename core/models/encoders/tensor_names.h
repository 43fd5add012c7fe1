#pragma once

#include "core/models/encoders/state_dict.h"

namespace slideaug {

// Gives the tensors of a vision transformer timm's names, if they have those of `transformers`
// (ViT, DINOv2 or CLIP), of Meta's DINOv2 code or of KEEP. Projections that timm packs into one
// matrix stay separate, as attn.{q,k,v}_proj and mlp.{gate,up}_proj.
void ConvertToTimmNames(StateDict& weights, bool is_transformers_model);

}  // namespace slideaug
