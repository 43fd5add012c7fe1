#pragma once

// The kernels of the views; see kernels/launch.h. They compute what core/transforms does on the
// host, from the same per-pixel functions. The first grid axis is always the tile.

#include <cstdint>

#include "core/transforms/views/step_arguments.h"
#include "core/transforms/views/warp.h"

namespace slideaug {

// Contiguous uint8 (N, H, W, 3) tiles, and (N, step_count) arguments.
struct ViewKernelInput {
  SLIDEAUG_HOST_DEVICE const uint8_t* GetTile(int64_t tile) const {
    return pixels + 3 * tile * pixel_count;
  }
  SLIDEAUG_HOST_DEVICE Int3 GetLevels(int64_t tile, int pixel_index) const {
    return LoadPixel(GetTile(tile) + 3 * pixel_index);
  }
  // Returns null if `step_index` is negative or the tile skips the step.
  SLIDEAUG_HOST_DEVICE StepArguments* FindStep(int64_t tile, int step_index) const {
    if (step_index < 0) return nullptr;
    StepArguments* step = &arguments[tile * step_count + step_index];
    return step->is_selected ? step : nullptr;
  }

  const uint8_t* pixels;
  ImageSize size;
  int pixel_count;
  StepArguments* arguments;
  int step_count;
};

// Grid: (tile, 1, group of four pixels). Applies consecutive steps in one pass: at most one
// rotation, at most one other spatial step, and then any pointwise steps. A filter excludes a
// rotation.
struct ViewPassKernel {
  static constexpr int kGroupSize = 4;

  ViewKernelInput input;
  uint8_t* output;
  int first_step_index, end_step_index;
  int rotation_index = -1;
  int sampling_index = -1;  // Of the other spatial step.
  bool is_aligned;          // Whether every group is three aligned 32-bit words, in both buffers.
  const uint16_t* column_sums;  // For a filter.
  const Displacement* fields;   // For the elastic step.
  ElasticGrid grid;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int /*unused*/, int group_index) const {
    const int first_index = kGroupSize * group_index;
    const StepArguments* rotation = input.FindStep(tile, rotation_index);
    const StepArguments* sampling = input.FindStep(tile, sampling_index);
    Group group{};
    if (rotation == nullptr && sampling == nullptr && is_aligned) {
      group = LoadGroup(input.GetTile(tile) + 3 * first_index);
    } else {
      const Orientation orientation = rotation == nullptr ? Orientation{} : rotation->orientation;
      for (int index = 0; index < kGroupSize; ++index) {
        const int pixel_index = SelectMin(first_index + index, input.pixel_count - 1);
        group.Push(SamplePixel(tile, pixel_index, orientation, sampling));
      }
    }
    for (int step_index = first_step_index; step_index < end_step_index; ++step_index) {
      const StepArguments* step = input.FindStep(tile, step_index);
      if (step == nullptr || IsSpatialStep(step->kind)) continue;
      for (int index = 0; index < kGroupSize; ++index) group.Push(MapPixel(*step, group.a));
    }
    uint8_t* destination = output + 3 * (tile * input.pixel_count + first_index);
    if (is_aligned) return StoreGroup(group, destination);
    for (int index = 0; index < SelectMin(kGroupSize, input.pixel_count - first_index); ++index) {
      destination[3 * index] = static_cast<uint8_t>(group.a.x);
      destination[3 * index + 1] = static_cast<uint8_t>(group.a.y);
      destination[3 * index + 2] = static_cast<uint8_t>(group.a.z);
      group.Push({});
    }
  }

 private:
  // A queue instead of an array, because a GPU cannot index its registers.
  struct Group {
    SLIDEAUG_HOST_DEVICE void Push(Int3 levels) { *this = {b, c, d, levels}; }

    Int3 a, b, c, d;
  };

  struct __attribute__((may_alias)) Words {
    uint32_t first, second, third;
  };

  static SLIDEAUG_HOST_DEVICE Int3 UnpackPixel(uint32_t bits) {
    return Vector3<uint32_t>{bits & 255, bits >> 8 & 255, bits >> 16 & 255}.Cast<int>();
  }
  static SLIDEAUG_HOST_DEVICE uint32_t PackPixel(Int3 levels) {
    return levels.x | levels.y << 8 | levels.z << 16;
  }
  static SLIDEAUG_HOST_DEVICE Group LoadGroup(const uint8_t* pixels) {
    const Words words = *reinterpret_cast<const Words*>(pixels);
    return {UnpackPixel(words.first), UnpackPixel(words.first >> 24 | words.second << 8),
            UnpackPixel(words.second >> 16 | words.third << 16), UnpackPixel(words.third >> 8)};
  }
  static SLIDEAUG_HOST_DEVICE void StoreGroup(const Group& group, uint8_t* pixels) {
    *reinterpret_cast<Words*>(pixels) = {PackPixel(group.a) | PackPixel(group.b) << 24,
                                         PackPixel(group.b) >> 8 | PackPixel(group.c) << 16,
                                         PackPixel(group.c) >> 16 | PackPixel(group.d) << 8};
  }

  SLIDEAUG_HOST_DEVICE Int3 SamplePixel(int64_t tile, int pixel_index, Orientation orientation,
                                        const StepArguments* step) const {
    const int width = input.size.width;
    const PixelPosition pixel{pixel_index % width, pixel_index / width};
    if (step == nullptr) {
      const PixelPosition source = orientation.GetSource(pixel, {width - 1, input.size.height - 1});
      return input.GetLevels(tile, source.y * width + source.x);
    }
    if (step->kind == StepKind::kBlur || step->kind == StepKind::kSharpness) {
      const uint16_t* sums = column_sums + 3 * (tile * input.pixel_count + pixel.y * width);
      const Int3 levels = input.GetLevels(tile, pixel_index);
      return {step->filter.FilterRow(sums, width, pixel.x, levels.x),
              step->filter.FilterRow(sums + 1, width, pixel.x, levels.y),
              step->filter.FilterRow(sums + 2, width, pixel.x, levels.z)};
    }
    const PixelPosition position = step->kind == StepKind::kElastic
                                       ? grid.GetSource(fields + tile * grid.GetCellCount(), pixel)
                                       : step->affine_map.GetSource(pixel);
    return SampleBilinear(input.GetTile(tile), input.size, orientation, position);
  }

  static SLIDEAUG_HOST_DEVICE Int3 MapPixel(const StepArguments& step, Int3 levels) {
    switch (step.kind) {
      case StepKind::kColour:
        return step.colour.contrast_map.MapLevels(
            step.colour.jitter.brightness_map.MapLevels(levels));
      case StepKind::kHsv: return step.hsv.MapLevels(levels.Cast<float>()).Cast<int>();
      case StepKind::kMacenko: return step.macenko.MapLevels(levels.Cast<float>()).Cast<int>();
      case StepKind::kReinhard: return step.reinhard.MapLevels(levels.Cast<float>()).Cast<int>();
      default: return step.stain.MapLevels(levels.Cast<float>()).Cast<int>();
    }
  }
};

// Grid: (tile, row, 3 * column + channel). The first half of a filter.
struct ColumnSumKernel {
  ViewKernelInput input;
  int step_index;
  uint16_t* sums;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int y, int index) const {
    const StepArguments* step = input.FindStep(tile, step_index);
    if (step == nullptr) return;
    sums[3 * (tile * input.pixel_count + y * input.size.width) + index] =
        step->filter.SumColumn(input.GetTile(tile) + index, input.size, y);
  }
};

// Grid: (tile, 1, 1). The generator is sequential.
struct ElasticNoiseKernel {
  ViewKernelInput input;
  int step_index;
  ElasticGrid grid;
  Displacement* fields;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int /*unused*/, int /*unused*/) const {
    const StepArguments* step = input.FindStep(tile, step_index);
    grid.GenerateNoise(step == nullptr ? 0 : step->elastic_seed,
                       fields + tile * grid.GetCellCount());
  }
};

// Grid: (tile, row, column). Smooths the columns of each field, and transposes the result.
struct ElasticSmoothingKernel {
  const Displacement* input;
  Displacement* output;
  int row_count, column_count;
  ElasticSmoothing smoothing;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int row, int column) const {
    Displacement sum{};
    for (int offset = -smoothing.radius; offset <= smoothing.radius; ++offset) {
      const int source_row = ElasticSmoothing::ReflectCell(row + offset, row_count);
      sum = sum.AddScaled(input[(tile * row_count + source_row) * column_count + column],
                          smoothing.GetWeight(offset));
    }
    output[(tile * column_count + column) * row_count + row] = sum;
  }
};

// The statistics below are reduced in two stages, without atomic operations, so that the order of
// the additions is fixed. A statistic has the type Sum, and the methods GetTerm and Finish.

struct ContrastStatistic {
  using Sum = int64_t;

  static SLIDEAUG_HOST_DEVICE Sum GetTerm(const StepArguments& step, Int3 levels) {
    return ColourJitter::ComputeLuma(step.colour.jitter.brightness_map.MapLevels(levels));
  }
  SLIDEAUG_HOST_DEVICE void Finish(int64_t /*tile*/, Sum sum, int pixel_count,
                                   StepArguments& step) const {
    step.colour.contrast_map = step.colour.jitter.CreateContrastMap(sum, pixel_count);
  }
};

struct ReinhardStatistic {
  using Sum = TissueMoments;

  ReinhardStatistics target;

  static SLIDEAUG_HOST_DEVICE Sum GetTerm(const StepArguments& /*step*/, Int3 levels) {
    return TissueMoments::FromSample(ReinhardStatistics::GetSample(levels.Cast<float>()));
  }
  SLIDEAUG_HOST_DEVICE void Finish(int64_t /*tile*/, const Sum& sum, int pixel_count,
                                   StepArguments& step) const {
    ReinhardStatistics source;
    step.is_selected = source.FitMoments(sum, pixel_count);
    step.reinhard = source.CreateMap(target);
  }
};

struct MacenkoStatistic {
  using Sum = TissueMoments;

  MacenkoEstimator* estimators;

  static SLIDEAUG_HOST_DEVICE Sum GetTerm(const StepArguments& /*step*/, Int3 levels) {
    return TissueMoments::FromSample(MacenkoEstimator::GetSample(levels.Cast<float>()));
  }
  SLIDEAUG_HOST_DEVICE void Finish(int64_t tile, const Sum& sum, int pixel_count,
                                   StepArguments& step) const {
    step.is_selected = estimators[tile].FitPlane(sum, pixel_count);
  }
};

// Grid: (tile, 1, part). A part has every part_count-th pixel.
template <typename Statistic>
struct PartialSumKernel {
  ViewKernelInput input;
  int step_index, part_count;
  typename Statistic::Sum* partial_sums;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int /*unused*/, int part) const {
    const StepArguments* step = input.FindStep(tile, step_index);
    if (step == nullptr) return;
    typename Statistic::Sum sum{};
    for (int index = part; index < input.pixel_count; index += part_count)
      sum = sum + Statistic::GetTerm(*step, input.GetLevels(tile, index));
    partial_sums[tile * part_count + part] = sum;
  }
};

// Grid: (tile, 1, 1).
template <typename Statistic>
struct TotalSumKernel {
  PartialSumKernel<Statistic> parts;
  Statistic statistic;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int /*unused*/, int /*unused*/) const {
    StepArguments* step = parts.input.FindStep(tile, parts.step_index);
    if (step == nullptr) return;
    typename Statistic::Sum sum{};
    for (int part = 0; part < parts.part_count; ++part)
      sum = sum + parts.partial_sums[tile * parts.part_count + part];
    statistic.Finish(tile, sum, parts.input.pixel_count, *step);
  }
};

// Grid: (tile, 1, pixel). Writes the (N, 2, pixel_count) keys of one pass of MacenkoEstimator.
struct MacenkoKeyKernel {
  ViewKernelInput input;
  int step_index, pass_index;
  MacenkoEstimator* estimators;
  float* keys;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int /*unused*/, int index) const {
    MacenkoEstimator::Keys pair{};
    if (input.FindStep(tile, step_index) != nullptr)
      pair = estimators[tile].GetKeys(pass_index, input.GetLevels(tile, index).Cast<float>());
    keys[2 * tile * input.pixel_count + index] = pair.first;
    keys[(2 * tile + 1) * input.pixel_count + index] = pair.second;
  }
};

// Grid: (tile, 1, 1). Completes the pass from its (N, 2, top_count) largest keys, in descending
// order.
struct MacenkoTailKernel {
  MacenkoKeyKernel pass;
  const float* top_keys;
  int64_t top_count;
  MacenkoStains target;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t tile, int /*unused*/, int /*unused*/) const {
    StepArguments* step = pass.input.FindStep(tile, pass.step_index);
    if (step == nullptr) return;
    MacenkoEstimator& estimator = pass.estimators[tile];
    const float* tail =
        top_keys + 2 * tile * top_count + estimator.GetPassTailRank(pass.pass_index);
    step->is_selected = estimator.FitTails(pass.pass_index, {tail[0], tail[top_count]});
    if (pass.pass_index == MacenkoEstimator::kTailPassCount - 1)
      step->macenko = estimator.CreateMap(target);
  }
};

}  // namespace slideaug
