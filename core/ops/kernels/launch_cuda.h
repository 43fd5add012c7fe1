#pragma once

#include <cuda_runtime_api.h>

#include "core/ops/kernels/kernels.h"

namespace slideaug {

// launch_cuda.cu instantiates this template for every kernel that runs on a GPU.
template <typename Kernel>
void LaunchCudaKernel(const Kernel& kernel, Grid grid, cudaStream_t stream);

}  // namespace slideaug
