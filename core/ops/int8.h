#pragma once

#include <memory>

#include "core/ops/layers.h"

namespace slideaug {

// The input width of an int8 layer must be a multiple of this value. Other layers run in float32.
inline constexpr int kInt8InputWidthMultiple = 8;

// Creates a CPU layer that multiplies in 8-bit integers and has float32 inputs and outputs. Weights
// are quantised per output channel. Inputs are quantised dynamically per row, so rows stay
// independent and no calibration is needed.
std::unique_ptr<Dense> MakeInt8Dense(const at::Tensor& weight, Epilogue epilogue);

}  // namespace slideaug
