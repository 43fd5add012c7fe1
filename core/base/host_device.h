#pragma once

// Marks an inline function that is compiled for both the CPU and CUDA devices.
#ifdef __CUDACC__
#define SLIDEAUG_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SLIDEAUG_HOST_DEVICE __attribute__((always_inline)) inline
#endif
