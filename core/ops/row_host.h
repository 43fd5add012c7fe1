#pragma once

// The operations of rows.h for rows in host memory, as SIMD loops on the calling thread.

#include <cstdint>

#include "core/ops/row_block.h"

namespace slideaug {

void CopyHostRows(const RowBlock& rows);

void StandardizeHostRows(const RowBlock& rows, const float* mean, const float* inverse_scale,
                         float* output);

// The residual of the row at `offset` starts at `residuals + offset * residual_stride`.
void AddHostResiduals(const RowBlock& rows, const float* scale, const float* residuals,
                      int64_t residual_stride);

}  // namespace slideaug
