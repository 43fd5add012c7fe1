#pragma once

#include "core/base/whitening_arrays.h"
#include "core/runtime/tensors.h"

// A Whitening as the tensors that core/base/whitening_arrays.h names.

namespace slideaug {

// `whitening` must be valid.
TensorMap ToWhiteningTensors(const Whitening& whitening);

// Whitens `rows`, of shape (N, width), with the whitening in `tensors`. Returns `rows` if `tensors`
// have none.
at::Tensor ApplyWhitening(const TensorMap& tensors, const at::Tensor& rows);

}  // namespace slideaug
