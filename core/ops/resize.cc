#include "core/ops/resize.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <span>
#include <vector>

#include "core/ops/kernels/launch.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

constexpr int kHeightAxis = 1;
constexpr int kWidthAxis = 2;

double ComputeSinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

double GetFilterRadius(ResizeFilter filter) {
  if (filter == ResizeFilter::kLanczos) return 3;
  return filter == ResizeFilter::kBicubic ? 2 : 1;
}

double EvaluateFilter(ResizeFilter filter, double position) {
  const double x = std::abs(position);
  if (x >= GetFilterRadius(filter)) return 0;
  if (filter == ResizeFilter::kLanczos) return ComputeSinc(x) * ComputeSinc(x / 3);
  if (filter == ResizeFilter::kBilinear) return 1 - x;
  // Keys' cubic with a = -0.5.
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

// LibTorch rounds the weights to the most fraction bits with which all of them fit in int16.
int CountFractionBits(ResizeReference reference, double max_weight) {
  if (reference == ResizeReference::kPillow) return ResampleKernel::kFractionBitCount;
  int bit_count = 0;
  while (bit_count < ResampleKernel::kFractionBitCount &&
         std::lround(std::ldexp(max_weight, bit_count + 1)) <= INT16_MAX)
    ++bit_count;
  return bit_count;
}

// Returns ResampleKernel::filter_table on `device`.
at::Tensor CreateFilterTable(int64_t input_length, int64_t output_length, ResizeFilter filter,
                             ResizeReference reference, c10::Device device) {
  const double scale = static_cast<double>(input_length) / static_cast<double>(output_length);
  const double filter_scale = std::max(scale, 1.0);
  const double support = GetFilterRadius(filter) * filter_scale;
  const int64_t row_length = 3 + 2 * static_cast<int64_t>(std::ceil(support));
  // Pinned memory makes the copy to a GPU asynchronous.
  const at::Tensor table = at::empty({output_length, row_length},
                                     at::TensorOptions(at::kInt).pinned_memory(device.is_cuda()));
  auto* entries = table.data_ptr<int32_t>();
  std::vector<double> weights(table.numel());  // In the layout of `table`.
  for (int position = 0; position < output_length; ++position) {
    const double center = (position + 0.5) * scale;
    const int first_tap = std::max(static_cast<int>(std::lround(center - support)), 0);
    const int tap_count =
        static_cast<int>(std::min<int64_t>(std::lround(center + support), input_length)) -
        first_tap;
    entries[position * row_length] = first_tap;
    entries[position * row_length + 1] = tap_count;
    const std::span row_weights = std::span(weights).subspan(position * row_length + 2, tap_count);
    for (int tap = 0; tap < tap_count; ++tap)
      row_weights[tap] = EvaluateFilter(filter, (first_tap + tap + 0.5 - center) / filter_scale);
    const double weight_sum = std::ranges::fold_left(row_weights, 0.0, std::plus());
    for (double& weight : row_weights) weight /= weight_sum;
  }
  const int bit_count = CountFractionBits(reference, std::ranges::max(weights));
  for (int64_t index = 0; index < std::ssize(weights); ++index) {
    if (index % row_length < 2) continue;
    entries[index] = static_cast<int32_t>(std::lround(weights[index] * (1 << bit_count))) *
                     (1 << (ResampleKernel::kFractionBitCount - bit_count));
  }
  return table.to(device, at::kInt, /*non_blocking=*/true);
}

at::Tensor ResizeAxis(const at::Tensor& input, int axis, int64_t output_length, ResizeFilter filter,
                      ResizeReference reference) {
  const int64_t input_length = input.size(axis);
  if (input_length == output_length) return input;
  std::vector<int64_t> output_shape = input.sizes().vec();
  output_shape[axis] = output_length;
  at::Tensor output = at::empty(output_shape, input.options());
  const at::Tensor table =
      CreateFilterTable(input_length, output_length, filter, reference, input.device());
  const int64_t inner_count = axis == kHeightAxis ? input.size(kWidthAxis) * 3 : 3;
  LaunchKernel(input.device(), output.numel() / output_length / inner_count, output_length,
               inner_count,
               ResampleKernel{input.data_ptr<uint8_t>(), output.data_ptr<uint8_t>(),
                              table.data_ptr<int32_t>(), table.size(1), input_length, output_length,
                              inner_count});
  return output;
}

}  // namespace

at::Tensor ResizePixels(const at::Tensor& pixels, ImageSize size, ResizeFilter filter,
                        ResizeReference reference) {
  return ResizeAxis(ResizeAxis(pixels, kWidthAxis, size.width, filter, reference), kHeightAxis,
                    size.height, filter, reference);
}

}  // namespace slideaug
