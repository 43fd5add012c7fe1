#pragma once

// A kernel is a struct whose operator()(outer, middle, inner) processes one element of a Grid. The
// same source runs as vectorised loops on a CPU and as a CUDA kernel on a GPU.

#include <ATen/Parallel.h>
#include <c10/core/Device.h>

#include <cstdint>

#include "core/base/cpu_clones.h"
#include "core/ops/kernels/kernels.h"

#ifdef SLIDEAUG_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "core/ops/kernels/launch_cuda.h"
#endif

namespace slideaug {

// Runs the range [begin, end) of the flattened outer and middle axes. `kernel` is passed by value
// so that the compiler can prove that stores do not alias its fields.
template <typename Kernel>
SLIDEAUG_CPU_CLONES void RunKernelRange(const Kernel kernel, Grid grid, int64_t begin,
                                        int64_t end) {
  auto outer_index = static_cast<int>(begin / grid.middle_count);
  auto middle_index = static_cast<int>(begin % grid.middle_count);
  for (int64_t flat_index = begin; flat_index < end; ++flat_index) {
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int inner_index = 0; inner_index < grid.inner_count; ++inner_index)
      kernel(outer_index, middle_index, inner_index);
    if (++middle_index == grid.middle_count) {
      middle_index = 0;
      ++outer_index;
    }
  }
}

template <typename Kernel>
void LaunchCpuKernel(Grid grid, const Kernel& kernel) {
  constexpr int kMinElementsPerThread = 4096;
  at::parallel_for(0, int64_t{grid.outer_count} * grid.middle_count,
                   1 + kMinElementsPerThread / grid.inner_count,
                   [&](int64_t begin, int64_t end) { RunKernelRange(kernel, grid, begin, end); });
}

// launch_cuda.cu must instantiate LaunchCudaKernel for `Kernel`.
template <typename Kernel>
void LaunchKernel([[maybe_unused]] c10::Device device, int64_t outer_count, int64_t middle_count,
                  int64_t inner_count, const Kernel& kernel) {
  const int64_t element_count = outer_count * middle_count * inner_count;
  if (element_count == 0) return;
  TORCH_CHECK(element_count <= INT32_MAX, "a kernel grid must have at most ", INT32_MAX,
              " elements; got ", element_count);
  const Grid grid{static_cast<int>(outer_count), static_cast<int>(middle_count),
                  static_cast<int>(inner_count)};
#ifdef SLIDEAUG_CUDA
  if (device.is_cuda()) {
    LaunchCudaKernel(kernel, grid, c10::cuda::getCurrentCUDAStream(device.index()).stream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return;
  }
#endif
  LaunchCpuKernel(grid, kernel);
}

}  // namespace slideaug
