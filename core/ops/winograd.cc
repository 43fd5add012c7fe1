#include "core/ops/winograd.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "core/base/cpu_clones.h"
#include "core/ops/batched_matmul.h"
#include "core/ops/winograd_transforms.h"
#include "core/runtime/aten.h"

// In this file, the template parameter `Transform` is Winograd4 or Winograd6, and `MapView` is
// BorderedMapView or UnborderedMapView.

namespace slideaug {
namespace {

constexpr int kLaneCount = 8;
// The row and column of the transformed input that are zero after upsampling.
constexpr int kZeroPointIndex = 2;

constexpr bool IsPointUsed(int point_index, bool upsample) {
  return !upsample || point_index != kZeroPointIndex;
}

// The result has one (input channels, output channels) matrix for each point.
template <typename Transform>
BatchedMatmul TransformWeights(const at::Tensor& weight, bool upsample) {
  std::vector<at::Tensor> rows =
      (at::tensor(at::ArrayRef<double>(Transform::kFilterTransform)) / Transform::kFilterDivisor)
          .view({-1, 3})
          .unbind();
  if (upsample) rows.erase(rows.begin() + kZeroPointIndex);
  const at::Tensor transform_1d = at::stack(rows);
  const at::Tensor transform_2d =
      (transform_1d.view({-1, 1, 3, 1}) * transform_1d.view({1, -1, 1, 3}))
          .view({-1, 9})
          .to(at::kFloat);
  const at::Tensor points =
      transform_2d.mm(weight.transpose(0, 1).reshape({-1, 9}).t()).contiguous();
  return {{points.const_data_ptr<float>(), static_cast<size_t>(points.numel())},
          {points.size(0), weight.size(1), weight.size(0)}};
}

// The square blocks of the output, indexed in row-major order across all images.
struct BlockGrid {
  struct Origin {
    int image_index, y, x;
  };

  Origin GetBlockOrigin(int64_t block_index, int block_side) const {
    return {static_cast<int>(block_index / column_count / row_count),
            static_cast<int>(block_index / column_count % row_count * block_side),
            static_cast<int>(block_index % column_count * block_side)};
  }

  int64_t row_count, column_count;
};

// The GetWindow method of each view returns an accessor for kSide x kSide pixels. The origin (y, x)
// may be -1, and is a coordinate in the map after upsampling by 2^upsample_shift.

// Coordinates beyond the edge are clamped to the border, which an output may overwrite.
struct BorderedMapView {
  static constexpr int64_t kBorderWidth = 1;
  static constexpr bool kIsLarge = true;  // Whether a map exceeds a core's cache.

  template <int kSide>
  SLIDEAUG_HOST_DEVICE auto GetWindow(int image_index, int y, int x, int upsample_shift) const {
    std::array<Lanes*, kSide> rows{};
    std::array<int64_t, kSide> column_offsets{};
    for (int i = 0; i < kSide; ++i) {
      rows[i] = data + (image_index * (height + 2) +
                        std::min<int64_t>((y + i) >> upsample_shift, height) + 1) *
                           (width + 2) * vectors_per_pixel;
      column_offsets[i] =
          (std::min<int64_t>((x + i) >> upsample_shift, width) + 1) * vectors_per_pixel;
    }
    return [rows, column_offsets](int i, int j) { return rows[i] + column_offsets[j]; };
  }

  Lanes* data;
  int64_t height, width, vectors_per_pixel;
  Lanes* padding_pixel;
};

// All coordinates beyond the edge map to `padding_pixel`.
struct UnborderedMapView : BorderedMapView {
  static constexpr int64_t kBorderWidth = 0;
  static constexpr bool kIsLarge = false;

  template <int kSide>
  SLIDEAUG_HOST_DEVICE auto GetWindow(int image_index, int y, int x, int /*upsample_shift*/) const {
    std::array<std::array<Lanes*, kSide>, kSide> pixels{};
    for (int i = 0; i < kSide; ++i) {
      for (int j = 0; j < kSide; ++j) {
        const bool in_bounds = y + i >= 0 && y + i < height && x + j >= 0 && x + j < width;
        pixels[i][j] =
            in_bounds ? data + ((image_index * height + y + i) * width + x + j) * vectors_per_pixel
                      : padding_pixel;
      }
    }
    return [pixels](int i, int j) { return pixels[i][j]; };
  }
};

// Prefetches half the rows of a window, from `first_column`. A cache line holds two vectors, so two
// consecutive calls cover it. The hardware does not predict the strides of a large map.
template <int kSide, typename Window>
SLIDEAUG_HOST_DEVICE void PrefetchWindow(const Window& get_pixel, int first_column,
                                         int64_t vector_index) {
  const int first_row = vector_index % 2 == 0 ? 0 : kSide / 2;
  for (int i = first_row; i < first_row + kSide / 2; ++i) {
#pragma GCC unroll 8
    for (int j = first_column; j < kSide; ++j)
      __builtin_prefetch(get_pixel(i, j) + vector_index, /*rw=*/0, /*locality=*/2);
  }
}

// Stores point p of block first_block + b at points[p * plane_stride + b * vectors_per_pixel].
template <typename Transform, bool kUpsample, typename MapView>
SLIDEAUG_CPU_CLONES void TransformInputBlocks(const MapView input, BlockGrid grid,
                                              int64_t first_block, int64_t block_count,
                                              Lanes* points, int64_t plane_stride) {
  constexpr int kPointCount = Transform::kPointCount;
  for (int64_t block = 0; block < block_count; ++block) {
    const auto [image_index, y, x] =
        grid.GetBlockOrigin(first_block + block, Transform::kOutputCount);
    const auto get_pixel =
        input.template GetWindow<kPointCount>(image_index, y - 1, x - 1, kUpsample ? 1 : 0);
    const auto get_next_pixel = input.template GetWindow<kPointCount>(
        image_index, y - 1, x - 1 + Transform::kOutputCount, kUpsample ? 1 : 0);
    for (int64_t vector_index = 0; vector_index < input.vectors_per_pixel; ++vector_index) {
      // The first two columns of the next window are the last two of this one.
      if (MapView::kIsLarge) PrefetchWindow<kPointCount>(get_next_pixel, 2, vector_index);
      std::array<typename Transform::Points, kPointCount> transformed_rows;
      typename Transform::Points line;
#pragma GCC unroll 8
      for (int i = 0; i < kPointCount; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < kPointCount; ++j) line[j] = get_pixel(i, j)[vector_index];
        transformed_rows[i] = Transform::TransformInput(line);
      }
      Lanes* destination = points + block * input.vectors_per_pixel + vector_index;
#pragma GCC unroll 8
      for (int j = 0; j < kPointCount; ++j) {
#pragma GCC unroll 8
        for (int i = 0; i < kPointCount; ++i) line[i] = transformed_rows[i][j];
        const typename Transform::Points column = Transform::TransformInput(line);
#pragma GCC unroll 8
        for (int i = 0; i < kPointCount; ++i) {
          if (IsPointUsed(i, kUpsample) && IsPointUsed(j, kUpsample))
            *std::exchange(destination, destination + plane_stride) = column[i];
        }
      }
    }
  }
}

// `points` has the layout that TransformInputBlocks writes.
template <typename Transform, bool kUpsample, bool kAccumulate, typename MapView>
SLIDEAUG_CPU_CLONES void TransformOutputBlocks(const MapView output, BlockGrid grid,
                                               int64_t first_block, int64_t block_count,
                                               const Lanes* points, int64_t plane_stride,
                                               const Lanes* bias, bool relu) {
  constexpr int kPointCount = Transform::kPointCount;
  constexpr int kOutputCount = Transform::kOutputCount;
  const Lanes lower_bound = Lanes{} - (relu ? 0 : INFINITY);
  for (int64_t block = 0; block < block_count; ++block) {
    const auto [image_index, y, x] = grid.GetBlockOrigin(first_block + block, kOutputCount);
    const auto get_pixel = output.template GetWindow<kOutputCount>(image_index, y, x, 0);
    const auto get_next_pixel =
        output.template GetWindow<kOutputCount>(image_index, y, x + kOutputCount, 0);
    for (int64_t vector_index = 0; vector_index < output.vectors_per_pixel; ++vector_index) {
      if (MapView::kIsLarge) PrefetchWindow<kOutputCount>(get_next_pixel, 0, vector_index);
      const Lanes* source = points + block * output.vectors_per_pixel + vector_index;
      std::array<typename Transform::Outputs, kPointCount> transformed_columns;
      typename Transform::Points line;
#pragma GCC unroll 8
      for (int j = 0; j < kPointCount; ++j) {
#pragma GCC unroll 8
        for (int i = 0; i < kPointCount; ++i) {
          line[i] = IsPointUsed(i, kUpsample) && IsPointUsed(j, kUpsample)
                        ? *std::exchange(source, source + plane_stride)
                        : Lanes{};
        }
        transformed_columns[j] = Transform::TransformOutput(line);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kOutputCount; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < kPointCount; ++j) line[j] = transformed_columns[j][i];
        const typename Transform::Outputs row = Transform::TransformOutput(line);
#pragma GCC unroll 8
        for (int j = 0; j < kOutputCount; ++j) {
          Lanes value = row[j] + bias[vector_index];
          if (kAccumulate) value += get_pixel(i, j)[vector_index];
          // This form of the comparison propagates NaN.
          get_pixel(i, j)[vector_index] = value < lower_bound ? lower_bound : value;
        }
      }
    }
  }
}

template <typename Transform, typename MapView, bool kUpsample, bool kAccumulate>
class WinogradAlgorithm {
 public:
  // The transformed blocks are column-major, so the filter is transposed.
  explicit WinogradAlgorithm(const ConvWeights& weights)
      : matmul_(TransformWeights<Transform>(weights.weight.transpose(2, 3), kUpsample)),
        bias_(weights.bias.contiguous()),
        relu_(weights.relu) {}

  int64_t output_channel_count() const { return bias_.numel(); }

  void ComputeConvolution(const at::Tensor& input, const at::Tensor& output) const {
    const auto count_blocks = [&](int axis) {
      return (output.size(axis) - 2 * MapView::kBorderWidth - 1) / Transform::kOutputCount + 1;
    };
    const BlockGrid grid{count_blocks(1), count_blocks(2)};
    const int64_t total_block_count = input.size(0) * grid.row_count * grid.column_count;
    const int64_t batch_size = ChooseBatchSize(total_block_count, input.size(3), output.size(3));
    std::atomic<int64_t> next_block = 0;
    at::parallel_for(0, at::get_num_threads(), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
      const at::Tensor input_points = AllocatePlanes(batch_size, input.size(3));
      const at::Tensor output_points = AllocatePlanes(batch_size, output.size(3));
      const at::Tensor zero_pixel = at::zeros({input.size(3)}, at::kFloat);
      const at::Tensor discarded_pixel = at::zeros({output.size(3)}, at::kFloat);
      for (int64_t first_block = next_block.fetch_add(batch_size); first_block < total_block_count;
           first_block = next_block.fetch_add(batch_size)) {
        const int64_t block_count = std::min(batch_size, total_block_count - first_block);
        TransformInputBlocks<Transform, kUpsample>(
            MakeView(input, zero_pixel), grid, first_block, block_count,
            static_cast<Lanes*>(input_points.data_ptr()), input_points.stride(0) / kLaneCount);
        matmul_.Multiply({input_points.const_data_ptr<float>(), input_points.stride(0)},
                         {output_points.data_ptr<float>(), output_points.stride(0)}, block_count);
        TransformOutputBlocks<Transform, kUpsample, kAccumulate>(
            MakeView(output, discarded_pixel), grid, first_block, block_count,
            static_cast<const Lanes*>(output_points.data_ptr()),
            output_points.stride(0) / kLaneCount, static_cast<const Lanes*>(bias_.data_ptr()),
            relu_);
      }
    });
  }

 private:
  static MapView MakeView(const at::Tensor& maps, const at::Tensor& padding_pixel) {
    return {BorderedMapView{static_cast<Lanes*>(maps.data_ptr()),
                            maps.size(1) - 2 * MapView::kBorderWidth,
                            maps.size(2) - 2 * MapView::kBorderWidth, maps.size(3) / kLaneCount,
                            static_cast<Lanes*>(padding_pixel.data_ptr())}};
  }

  // Returns the number of blocks per multiplication: small enough to stay in the cache, and large
  // enough to amortise loading the weights.
  static int64_t ChooseBatchSize(int64_t total_block_count, int64_t input_channel_count,
                                 int64_t output_channel_count) {
    const int64_t batch_size = input_channel_count * output_channel_count <= 128 * 128 ? 24 : 96;
    if (total_block_count >= 8 * batch_size) return batch_size;
    // A small workload is divided evenly, to avoid a short last batch.
    constexpr int64_t kMaxEvenBatchSize = 56;
    const int64_t batch_count = (total_block_count - 1) / kMaxEvenBatchSize + 1;
    return (total_block_count - 1) / batch_count + 1;
  }

  // Allocates one (block_count, channel_count) plane per point. A cache line of padding after each
  // plane keeps the planes from mapping to the same cache sets.
  static at::Tensor AllocatePlanes(int64_t block_count, int64_t channel_count) {
    constexpr int64_t kSide = Transform::kPointCount - (kUpsample ? 1 : 0);
    constexpr int64_t kFloatsPerCacheLine = 16;
    return at::empty({kSide * kSide, block_count * channel_count + kFloatsPerCacheLine}, at::kFloat)
        .narrow(1, 0, block_count * channel_count)
        .view({kSide * kSide, block_count, channel_count});
  }

  BatchedMatmul matmul_;
  at::Tensor bias_;
  bool relu_;
};

template <bool kUpsample>
class WinogradFeatureMapConv : public FeatureMapConv {
 public:
  explicit WinogradFeatureMapConv(const ConvWeights& weights) : algorithm_(weights) {}

  at::Tensor operator()(const at::Tensor& maps, DeviceExecutor& executor) const override {
    const auto get_output_size = [&](int axis) {
      return (maps.size(axis) - 2) * (kUpsample ? 2 : 1) + 2;
    };
    at::Tensor output = executor.AllocateScratchTensor(
        {maps.size(0), get_output_size(1), get_output_size(2), algorithm_.output_channel_count()},
        at::kFloat);
    algorithm_.ComputeConvolution(maps, output);
    return output;
  }

 private:
  WinogradAlgorithm<Winograd6, BorderedMapView, kUpsample, /*kAccumulate=*/false> algorithm_;
};

template <bool kAccumulate>
class WinogradNhwcConv : public NhwcConv {
 public:
  explicit WinogradNhwcConv(const ConvWeights& weights) : algorithm_(weights) {}

  at::Tensor operator()(const at::Tensor& input, at::Tensor output) const override {
    output = PrepareOutput(
        std::move(output),
        {input.size(0), input.size(1), input.size(2), algorithm_.output_channel_count()},
        at::kFloat);
    algorithm_.ComputeConvolution(input, output);
    return output;
  }

 private:
  WinogradAlgorithm<Winograd4, UnborderedMapView, /*kUpsample=*/false, kAccumulate> algorithm_;
};

}  // namespace

std::unique_ptr<NhwcConv> MakeWinogradNhwcConv(const ConvWeights& weights, bool accumulate) {
  if (accumulate) return std::make_unique<WinogradNhwcConv<true>>(weights);
  return std::make_unique<WinogradNhwcConv<false>>(weights);
}

std::unique_ptr<FeatureMapConv> MakeWinogradFeatureMapConv(const ConvWeights& weights,
                                                           bool upsample) {
  if (upsample) return std::make_unique<WinogradFeatureMapConv<true>>(weights);
  return std::make_unique<WinogradFeatureMapConv<false>>(weights);
}

}  // namespace slideaug
