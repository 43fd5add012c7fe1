#include "core/ops/batched_matmul.h"

#include <algorithm>

#include "core/base/cpu_clones.h"

namespace slideaug {
namespace {

// A block of 6 rows by 2 vectors fills the 16 registers of AVX2, and one of 6 by 4 nearly fills the
// 32 of AVX-512.
constexpr int kBlockRowCount = 6;
constexpr int kWideLaneCount = 16;

// One panel of weights times all rows of one matrix.
struct PanelProduct {
  const float* input;
  const float* panel;
  float* output;
  int64_t row_count, input_width, output_width;
};

template <int kLaneCount>
struct Simd {
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute on a dependent alias
  typedef float Vector __attribute__((vector_size(kLaneCount * sizeof(float)), may_alias));
};

// Prefetches from `next_panel`, which advances by `prefetch_step` bytes for each input column.
template <int kLaneCount, int kVectorCount, int kRowCount>
[[gnu::always_inline]] inline void MultiplyBlock(const PanelProduct& product, int64_t first_row,
                                                 const char*& next_panel, int64_t prefetch_step) {
  using Vector = Simd<kLaneCount>::Vector;
  Vector sums[kRowCount][kVectorCount] = {};  // NOLINT(modernize-avoid-c-arrays)
  const float* input = product.input + first_row * product.input_width;
  const auto* weights = reinterpret_cast<const Vector*>(product.panel);
#pragma GCC unroll 2
  for (int64_t column = 0; column < product.input_width; ++column) {
    __builtin_prefetch(next_panel, /*rw=*/0, /*locality=*/2);
    next_panel += prefetch_step;
#pragma GCC unroll 6
    for (int row = 0; row < kRowCount; ++row) {
      const float value = input[row * product.input_width + column];
#pragma GCC unroll 4
      for (int i = 0; i < kVectorCount; ++i) sums[row][i] += value * weights[i];
    }
    weights += kVectorCount;
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRowCount; ++row) {
    auto* output =
        reinterpret_cast<Vector*>(product.output + (first_row + row) * product.output_width);
#pragma GCC unroll 4
    for (int i = 0; i < kVectorCount; ++i) output[i] = sums[row][i];
  }
}

// The weights of a large layer exceed the cache, so each panel prefetches the next one evenly.
template <int kLaneCount, int kVectorCount>
SLIDEAUG_CPU_CLONES void MultiplyPanel(const PanelProduct product) {
  constexpr int64_t kPanelWidth = int64_t{kLaneCount} * kVectorCount;
  const int64_t block_count = (product.row_count + kBlockRowCount - 1) / kBlockRowCount;
  const int64_t step = std::min<int64_t>(64, kPanelWidth * int64_t{sizeof(float)} / block_count);
  const auto* next_panel =
      reinterpret_cast<const char*>(product.panel + product.input_width * kPanelWidth);
  int64_t row = 0;
  for (; row + kBlockRowCount <= product.row_count; row += kBlockRowCount)
    MultiplyBlock<kLaneCount, kVectorCount, kBlockRowCount>(product, row, next_panel, step);
  if (row + 4 <= product.row_count) {
    MultiplyBlock<kLaneCount, kVectorCount, 4>(product, row, next_panel, step);
    row += 4;
  }
#pragma GCC unroll 1
  for (; row < product.row_count; ++row)
    MultiplyBlock<kLaneCount, kVectorCount, 1>(product, row, next_panel, 0);
}

auto SelectPanelFunction(int lane_count, int64_t panel_width) {
  if (panel_width == 64) return MultiplyPanel<kWideLaneCount, 4>;
  if (panel_width == 48) return MultiplyPanel<kWideLaneCount, 3>;
  if (panel_width == 32) return MultiplyPanel<kWideLaneCount, 2>;
  if (panel_width == 8) return MultiplyPanel<8, 1>;
  return lane_count == kWideLaneCount ? MultiplyPanel<kWideLaneCount, 1> : MultiplyPanel<8, 2>;
}

int64_t ChoosePanelWidth(int64_t output_width, int lane_count) {
  for (int64_t width = lane_count == kWideLaneCount ? 64 : 16; width > 0; width -= 16) {
    if (output_width % width == 0) return width;
  }
  return BatchedMatmul::kWidthMultiple;
}

}  // namespace

int BatchedMatmul::GetNativeLaneCount() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("x86-64-v4") != 0) return kWideLaneCount;
#endif
  return 8;
}

BatchedMatmul::BatchedMatmul(std::span<const float> weights, Shape shape, int lane_count)
    : shape_(shape),
      lane_count_(lane_count),
      panel_width_(ChoosePanelWidth(shape.output_width, lane_count)),
      // The last panel prefetches one more.
      packed_weights_((weights.size() + shape.input_width * panel_width_) * sizeof(float) /
                          sizeof(CacheLine) +
                      1) {
  auto* destination = reinterpret_cast<float*>(packed_weights_.data());
  for (int64_t matrix = 0; matrix < shape.matrix_count; ++matrix) {
    for (int64_t first_column = 0; first_column < shape.output_width;
         first_column += panel_width_) {
      for (int64_t row = 0; row < shape.input_width; ++row) {
        destination = std::ranges::copy(
                          weights.subspan((matrix * shape.input_width + row) * shape.output_width +
                                              first_column,
                                          panel_width_),
                          destination)
                          .out;
      }
    }
  }
}

void BatchedMatmul::Multiply(Matrices<const float> input, Matrices<float> output,
                             int64_t row_count) const {
  if (row_count == 0) return;
  const auto multiply_panel = SelectPanelFunction(lane_count_, panel_width_);
  const auto* panel = reinterpret_cast<const float*>(packed_weights_.data());
  for (int64_t matrix = 0; matrix < shape_.matrix_count; ++matrix) {
    for (int64_t column = 0; column < shape_.output_width; column += panel_width_) {
      multiply_panel({input.data + matrix * input.stride, panel,
                      output.data + matrix * output.stride + column, row_count, shape_.input_width,
                      shape_.output_width});
      panel += shape_.input_width * panel_width_;
    }
  }
}

}  // namespace slideaug
