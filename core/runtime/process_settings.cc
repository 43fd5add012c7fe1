#include "core/runtime/process_settings.h"

#include <ATen/Context.h>
#include <c10/util/Flags.h>

#include <algorithm>
#include <cstdlib>

#ifdef SLIDEAUG_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#endif

// Declared here because the macros of c10/util/Logging.h conflict with Abseil's.
C10_DECLARE_int(caffe2_log_level);

namespace slideaug {

void ConfigureLibTorchForProcess() {
  // Warning handlers are per thread, but the default handler of every thread writes to this log.
  constexpr int kErrorLogLevel = 2;
  FLAGS_caffe2_log_level = kErrorLogLevel;
  at::globalContext().setAllowTF32CuDNN(false);
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", 1);  // NOLINT(concurrency-mt-unsafe): no threads yet
}

void EnableTf32Convolutions() { at::globalContext().setAllowTF32CuDNN(true); }

void LimitDeviceMemory([[maybe_unused]] c10::Device device, [[maybe_unused]] int64_t byte_count) {
#ifdef SLIDEAUG_CUDA
  if (!device.is_cuda()) return;
  at::globalContext().lazyInitDevice(c10::kCUDA);
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
  const double fraction =
      static_cast<double>(byte_count) / static_cast<double>(properties.totalGlobalMem);
  c10::cuda::CUDACachingAllocator::setMemoryFraction(std::min(1.0, fraction), device.index());
#endif
}

}  // namespace slideaug
