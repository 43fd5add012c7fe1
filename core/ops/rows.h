#pragma once

// The first and last steps of augmenting a RowBlock, on the host or on a device. Each is one pass
// that includes the conversion of the element type. None allocates memory or waits for the device.

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "core/ops/kernels/row_kernels.h"
#include "core/ops/placement.h"
#include "core/ops/row_block.h"
#include "core/ops/row_layer.h"

namespace slideaug {

// Float32 (D), in the memory that holds the rows. The last two are zero for a constant feature.
struct Standardization {
  at::Tensor mean, scale, inverse_scale;
};

// Copies the rows bit for bit, and records their faults.
void CopyRows(const RowBlock& rows);

// Writes (input - mean) * inverse_scale to the first rows of `output`, a contiguous matrix. For
// host rows it is float32.
void StandardizeRows(const RowBlock& rows, const Standardization& standardization,
                     const at::Tensor& output);

// Writes input + scale * residual to the rows' output, and records their faults. `residuals` is
// contiguous (N, D), or (D) if all rows share it. For host rows it is float32, and `tails` is null.
void AddResiduals(const RowBlock& rows, const Standardization& standardization,
                  const at::Tensor& residuals, const PairedTail* tails = nullptr);

// `weight` is a float32 (output width, input width) CPU tensor. The layer multiplies in float32,
// unless `placement` selects int8 or has the dtype int16.
RowLayer MakeRowLayer(const at::Tensor& weight, Placement placement = {});

// `tensor` is a vector, or a matrix whose rows are contiguous.
MatrixView ToMatrixView(const at::Tensor& tensor);

// The remaining functions are for device memory only.

// Aliases the input of `rows`.
at::Tensor WrapInputRows(const RowBlock& rows);

// Zeroes the faults of `rows`, and copies the selected rows to `sample`.
void PrepareReport(const RowBlock& rows, RowSelection selection, float* sample);

void LaunchRowKernel(c10::Device device, int64_t row_count, const PairedCoordinatesKernel& kernel);
void LaunchRowKernel(c10::Device device, const RowCountersKernel& kernel);

}  // namespace slideaug
