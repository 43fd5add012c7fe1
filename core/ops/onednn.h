#pragma once

// The CPU backend of layers.h. Available in builds that define SLIDEAUG_ONEDNN.

#include <functional>
#include <memory>

#include "core/ops/layers.h"

namespace slideaug {

// These predicates respect ONEDNN_MAX_CPU_ISA.
bool CpuHasAvx2();
bool CpuHasVnni();
bool CpuHasBf16();
bool CpuHasAmx();

std::unique_ptr<Dense> MakeOneDnnDense(const at::Tensor& weight, Epilogue epilogue,
                                       at::ScalarType dtype);
std::unique_ptr<NhwcConv> MakeOneDnnConv(const ConvWeights& weights, ConvOptions options,
                                         at::ScalarType dtype);

// Multiplies `input` by fixed weights and writes the product to `output`. Thread-safe.
using MatmulFunction = std::function<void(const at::Tensor& input, const at::Tensor& output)>;

// Computes int32 output = input * weights^T, for a uint8 input and int8 weights.
MatmulFunction MakeOneDnnInt8Matmul(const at::Tensor& weights);

}  // namespace slideaug
