#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "core/ops/kernels/launch_cuda.cuh"

namespace slideaug {

#define INSTANTIATE(Kernel) template void LaunchCudaKernel(const Kernel&, Grid, cudaStream_t)
#define INSTANTIATE_FLOATS(Kernel) \
  INSTANTIATE(Kernel<float>);      \
  INSTANTIATE(Kernel<c10::Half>);  \
  INSTANTIATE(Kernel<c10::BFloat16>)

INSTANTIATE(NoiseKernel);
INSTANTIATE(HashedNoiseKernel);
INSTANTIATE(ScaleAndAddNoiseKernel);
INSTANTIATE(ResampleKernel);
INSTANTIATE(BorderKernel);
INSTANTIATE(InterleaveKernel);
INSTANTIATE(MaxPoolKernel<int16_t>);
INSTANTIATE(MaxPoolKernel<int32_t>);
INSTANTIATE_FLOATS(FromPixelsKernel);
INSTANTIATE_FLOATS(ToPixelsKernel);
INSTANTIATE_FLOATS(RowMomentsKernel);
INSTANTIATE_FLOATS(AffineKernel);

}  // namespace slideaug
