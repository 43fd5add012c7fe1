#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "core/ops/kernels/launch_cuda.cuh"
#include "core/ops/pixel_kernels.h"
#include "core/ops/view_kernels.h"

namespace slideaug {

#define INSTANTIATE(Kernel) template void LaunchCudaKernel(const Kernel&, Grid, cudaStream_t)
#define INSTANTIATE_STATISTIC(Statistic)    \
  INSTANTIATE(PartialSumKernel<Statistic>); \
  INSTANTIATE(TotalSumKernel<Statistic>)
#define INSTANTIATE_FORMAT(T)       \
  INSTANTIATE(ReadFormatKernel<T>); \
  INSTANTIATE(WriteFormatKernel<T>)

INSTANTIATE(ViewPassKernel);
INSTANTIATE(ColumnSumKernel);
INSTANTIATE(ElasticNoiseKernel);
INSTANTIATE(ElasticSmoothingKernel);
INSTANTIATE(MacenkoKeyKernel);
INSTANTIATE(MacenkoTailKernel);
INSTANTIATE(ResizeTileKernel);
INSTANTIATE_STATISTIC(ContrastStatistic);
INSTANTIATE_STATISTIC(ReinhardStatistic);
INSTANTIATE_STATISTIC(MacenkoStatistic);
INSTANTIATE_FORMAT(uint8_t);
INSTANTIATE_FORMAT(c10::Half);
INSTANTIATE_FORMAT(c10::BFloat16);
INSTANTIATE_FORMAT(float);
INSTANTIATE_FORMAT(double);

}  // namespace slideaug
