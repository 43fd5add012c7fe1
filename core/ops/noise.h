#pragma once

#include <ATen/core/Tensor.h>

namespace slideaug {

// Returns standard normal (N, width) values on the device of `counters`, an int64 (N, 2) tensor
// with each row's random key and index in its bag. A row depends only on those two and `width`.
at::Tensor GenerateRowNoise(const at::Tensor& counters, int64_t width);

// Like GenerateRowNoise, with the faster generator of kernels/row_noise.h.
at::Tensor GenerateHashedRowNoise(const at::Tensor& counters, int64_t width);

// Writes one row of GenerateHashedRowNoise to `output`, which has room for an even number of
// values.
void GenerateHostRowNoise(uint64_t key, int64_t row_index, int64_t width, float* output);

// Sets `rows`, contiguous float32 (N, D), to rows * gains + noise * deviations, where both factors
// are float32 (N, 1). The noise is triangular with a variance of 1. It depends on the same
// `counters` as the functions above, and is independent of their values.
void ScaleAndAddRowNoise(const at::Tensor& counters, const at::Tensor& gains,
                         const at::Tensor& deviations, const at::Tensor& rows);

// For training only: the sequence is reproducible on one device type, not across device types.
at::Generator CreateSeededGenerator(c10::Device device, uint64_t seed);

}  // namespace slideaug
