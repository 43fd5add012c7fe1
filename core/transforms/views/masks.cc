#include "core/transforms/views/masks.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <type_traits>
#include <vector>

#include "core/base/cpu_clones.h"
#include "core/base/status.h"
#include "core/transforms/views/nearest_sources.h"
#include "core/transforms/views/views.h"

namespace slideaug {
namespace {

// A filter reads neighbouring pixels too, but moves none.
bool IsGeometricStep(StepKind kind) {
  return IsSpatialStep(kind) && kind != StepKind::kBlur && kind != StepKind::kSharpness;
}

// In this file, `ElementSize` is size_t or a FixedSize, for which a copy is a single instruction.
template <size_t kByteCount>
using FixedSize = std::integral_constant<size_t, kByteCount>;

template <typename ElementSize>
SLIDEAUG_CPU_CLONES void RotatePlane(const std::byte* __restrict source, ImageSize size,
                                     ElementSize element_size, Orientation orientation,
                                     std::byte* __restrict destination) {
  // The source rows of this many columns stay in the L1 cache, even if the width is a power of two.
  constexpr int kTransposedStripWidth = 16;
  const auto get_source_index = [&](PixelPosition pixel) {
    const auto [x, y] = orientation.GetSource(pixel, {size.width - 1, size.height - 1});
    return int64_t{y} * size.width + x;
  };
  const int64_t column_stride = get_source_index({1, 0}) - get_source_index({0, 0});
  const int strip_width = orientation.swaps_axes ? kTransposedStripWidth : size.width;
  for (int first_x = 0; first_x < size.width; first_x += strip_width) {
    const int count = std::min(strip_width, size.width - first_x);
    for (int y = 0; y < size.height; ++y) {
      const std::byte* input = source + get_source_index({first_x, y}) * element_size;
      std::byte* output = destination + (int64_t{y} * size.width + first_x) * element_size;
      const auto copy_elements = [&](int64_t stride, int element_count) {
        for (int64_t x = 0; x < element_count; ++x)
          std::memcpy(output + x * element_size, input + x * stride * std::ptrdiff_t(element_size),
                      element_size);
      };
      // The compiler vectorises or unrolls each case with a constant argument.
      if (column_stride == 1) {
        copy_elements(1, count);
      } else if (column_stride == -1) {
        copy_elements(-1, count);
      } else if (count == kTransposedStripWidth) {
        copy_elements(column_stride, kTransposedStripWidth);
      } else {
        copy_elements(column_stride, count);
      }
    }
  }
}

template <typename ElementSize>
void GatherElements(const std::byte* __restrict source, std::span<const int32_t> indices,
                    ElementSize element_size, std::byte* __restrict destination) {
#pragma GCC unroll 8
  for (size_t index = 0; index < indices.size(); ++index) {
    std::memcpy(destination + index * element_size, source + indices[index] * element_size,
                element_size);
  }
}

template <typename ElementSize>
void ApplyStepToPlanes(const StepArguments& step, const MaskLayout& layout,
                       ElementSize element_size, const std::byte* source, std::byte* destination) {
  const size_t plane_byte_count = layout.size.pixels() * element_size;
  const size_t byte_count = layout.plane_count * plane_byte_count;
  const auto gather_run = [&](int32_t first_index, std::span<const int32_t> source_indices) {
    for (size_t offset = 0; offset < byte_count; offset += plane_byte_count) {
      GatherElements(source + offset, source_indices, element_size,
                     destination + offset + first_index * element_size);
    }
  };
  if (step.kind == StepKind::kRotation) {
    for (size_t offset = 0; offset < byte_count; offset += plane_byte_count) {
      RotatePlane(source + offset, layout.size, element_size, step.orientation,
                  destination + offset);
    }
  } else if (step.kind == StepKind::kElastic) {
    VisitElasticSources(layout.size, step.elastic_seed, gather_run);
  } else {
    VisitAffineSources(layout.size, step.affine_map, gather_run);
  }
}

void ApplyStepToTile(const StepArguments& step, const MaskLayout& layout, const std::byte* source,
                     std::byte* destination) {
  switch (layout.element_size) {
    case 1: ApplyStepToPlanes(step, layout, FixedSize<1>(), source, destination); break;
    case 2: ApplyStepToPlanes(step, layout, FixedSize<2>(), source, destination); break;
    case 4: ApplyStepToPlanes(step, layout, FixedSize<4>(), source, destination); break;
    case 8: ApplyStepToPlanes(step, layout, FixedSize<8>(), source, destination); break;
    default: ApplyStepToPlanes(step, layout, layout.element_size, source, destination);
  }
}

}  // namespace

absl::Status TransformMasks(const View& view, uint64_t random_key, const MaskLayout& layout,
                            std::span<const std::byte> source, std::span<std::byte> destination) {
  const size_t tile_byte_count = layout.plane_count * layout.size.pixels() * layout.element_size;
  const size_t byte_count = layout.tile_count * tile_byte_count;
  if (source.size() != byte_count || destination.size() != byte_count) {
    return MakeInvalidArgumentError("the masks and their output must have ", byte_count,
                                    " bytes; got ", source.size(), " and ", destination.size());
  }
  if (byte_count == 0) return absl::OkStatus();

  std::unique_ptr<std::byte[]> scratch;  // NOLINT(modernize-avoid-c-arrays): uninitialised
  for (int64_t tile_index = 0; tile_index < layout.tile_count; ++tile_index) {
    std::vector<float> parameters = DrawViewParameters(
        view, random_key, tile_index, {.is_square = layout.size.width == layout.size.height});
    std::vector<SelectedStep> steps = ListSelectedSteps(view, parameters);
    std::erase_if(steps, [](const SelectedStep& step) { return !IsGeometricStep(step.kind); });
    const std::byte* input = &source[tile_index * tile_byte_count];
    std::byte* tile_output = &destination[tile_index * tile_byte_count];
    if (steps.empty()) std::memcpy(tile_output, input, tile_byte_count);
    if (steps.size() > 1 && !scratch)
      scratch = std::make_unique_for_overwrite<std::byte[]>(tile_byte_count);  // NOLINT(*-c-arrays)
    // The steps alternate between two buffers, and the last one writes to the destination.
    for (size_t remaining_count = steps.size(); const SelectedStep& step : steps) {
      ABSL_ASSIGN_OR_RETURN(const StepArguments arguments, CreateStepArguments(step, layout.size));
      std::byte* output = --remaining_count % 2 == 0 ? tile_output : scratch.get();
      ApplyStepToTile(arguments, layout, input, output);
      input = output;
    }
  }
  return absl::OkStatus();
}

}  // namespace slideaug
