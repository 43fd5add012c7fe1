#include "core/ops/noise.h"

#include <ATen/Context.h>

#include <array>

#include "core/ops/kernels/launch.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

// Each invocation of `Kernel` writes `block_width` values.
template <typename Kernel>
at::Tensor LaunchNoiseKernel(const at::Tensor& counters, int64_t width, int64_t block_width) {
  const int64_t block_count = (width + block_width - 1) / block_width;
  const at::Tensor noise = at::empty({counters.size(0), block_width * block_count},
                                     counters.options().dtype(at::kFloat));
  LaunchKernel(counters.device(), counters.size(0), 1, block_count,
               Kernel{static_cast<const uint64_t*>(counters.data_ptr()), noise.data_ptr<float>(),
                      block_count});
  return noise.narrow(1, 0, width);
}

}  // namespace

at::Tensor GenerateRowNoise(const at::Tensor& counters, int64_t width) {
  return LaunchNoiseKernel<NoiseKernel>(counters, width, /*block_width=*/4);
}

at::Tensor GenerateHashedRowNoise(const at::Tensor& counters, int64_t width) {
  return LaunchNoiseKernel<HashedNoiseKernel>(counters, width, /*block_width=*/2);
}

void GenerateHostRowNoise(uint64_t key, int64_t row_index, int64_t width, float* output) {
  const std::array counters = {key, static_cast<uint64_t>(row_index)};
  const int64_t pair_count = (width + 1) / 2;
  RunKernelRange(HashedNoiseKernel{counters.data(), output, pair_count},
                 {1, 1, static_cast<int>(pair_count)}, 0, 1);
}

void ScaleAndAddRowNoise(const at::Tensor& counters, const at::Tensor& gains,
                         const at::Tensor& deviations, const at::Tensor& rows) {
  TORCH_CHECK(gains.is_contiguous() && deviations.is_contiguous() && rows.is_contiguous(),
              "gains, deviations and rows must be contiguous");
  LaunchKernel(rows.device(), rows.size(0), 1, rows.size(1),
               ScaleAndAddNoiseKernel{static_cast<const uint64_t*>(counters.data_ptr()),
                                      gains.data_ptr<float>(), deviations.data_ptr<float>(),
                                      rows.data_ptr<float>(), rows.size(1)});
}

at::Generator CreateSeededGenerator(c10::Device device, uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device).clone();
  generator.set_current_seed(seed);
  return generator;
}

}  // namespace slideaug
