#include "core/ops/kernels/launch_cuda.cuh"
#include "core/ops/kernels/row_kernels.h"

namespace slideaug {

template void LaunchCudaKernel(const PrepareReportKernel&, Grid, cudaStream_t);
template void LaunchCudaKernel(const CopyRowsKernel&, Grid, cudaStream_t);
template void LaunchCudaKernel(const StandardizeRowsKernel&, Grid, cudaStream_t);
template void LaunchCudaKernel(const AddResidualsKernel&, Grid, cudaStream_t);
template void LaunchCudaKernel(const PairedCoordinatesKernel&, Grid, cudaStream_t);
template void LaunchCudaKernel(const RowCountersKernel&, Grid, cudaStream_t);

}  // namespace slideaug
