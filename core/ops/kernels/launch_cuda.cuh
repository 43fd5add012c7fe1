#pragma once

// Defines LaunchCudaKernel, for the .cu files that instantiate it.

#include "core/ops/kernels/launch_cuda.h"

namespace slideaug {

inline constexpr unsigned kThreadsPerBlock = 256;

template <typename Kernel>
__global__ void RunKernelElement(const Kernel kernel, Grid grid) {
  const unsigned thread_index = blockIdx.x * kThreadsPerBlock + threadIdx.x;
  const unsigned flat_index = thread_index / grid.inner_count;
  const unsigned outer_index = flat_index / grid.middle_count;
  if (outer_index < grid.outer_count) {
    kernel(outer_index, flat_index - outer_index * grid.middle_count,
           thread_index - flat_index * grid.inner_count);
  }
}

template <typename Kernel>
void LaunchCudaKernel(const Kernel& kernel, Grid grid, cudaStream_t stream) {
  const unsigned element_count = grid.outer_count * grid.middle_count * grid.inner_count;
  const unsigned block_count = (element_count + kThreadsPerBlock - 1) / kThreadsPerBlock;
  RunKernelElement<<<block_count, kThreadsPerBlock, 0, stream>>>(kernel, grid);
}

}  // namespace slideaug
