#include "core/ops/view_passes.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/topk.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <vector>

#include "core/ops/images.h"
#include "core/ops/kernels/launch.h"
#include "core/ops/pixel_kernels.h"
#include "core/ops/view_kernels.h"

namespace slideaug {
namespace {

// Launches the kernels of one pass. Its temporary memory may be freed while they are queued,
// because the allocator reuses it only on the same stream.
class ViewPass {
 public:
  ViewPass(const ViewPlan& plan, const at::Tensor& pixels, int first_step_index)
      : plan_(plan),
        pixels_(pixels),
        tile_count_(pixels.size(0)),
        input_{pixels.data_ptr<uint8_t>(), GetImageSize(pixels),
               static_cast<int>(GetImageSize(pixels).pixels()),
               static_cast<StepArguments*>(plan.arguments.data_ptr()),
               static_cast<int>(plan.step_kinds.size())},
        kernel_{.input = input_,
                .first_step_index = first_step_index,
                .end_step_index = first_step_index,
                .grid = plan.elastic_grid} {}

  // Takes as many steps as possible, at least one, and returns the index of the next.
  int AddSteps() {
    int& index = kernel_.end_step_index;
    while (index < input_.step_count && TryAddStep(index)) ++index;
    return index;
  }

  void Run(const at::Tensor& output) {
    kernel_.output = output.data_ptr<uint8_t>();
    constexpr int kGroupSize = ViewPassKernel::kGroupSize;
    const auto address_bits =
        reinterpret_cast<uintptr_t>(input_.pixels) | reinterpret_cast<uintptr_t>(kernel_.output);
    kernel_.is_aligned = input_.pixel_count % kGroupSize == 0 && address_bits % 4 == 0;
    Launch(1, (input_.pixel_count + kGroupSize - 1) / kGroupSize, kernel_);
  }

 private:
  bool TryAddStep(int index) {
    using enum StepKind;
    const bool is_first = index == kernel_.first_step_index;
    const bool follows_rotation = index - 1 == kernel_.rotation_index;
    // A statistic of the levels does not depend on their orientation.
    const bool has_input_levels =
        is_first || (follows_rotation && index - 1 == kernel_.first_step_index);
    switch (const StepKind kind = plan_.step_kinds[index]) {
      case kRotation:
        // A rotation commutes with pointwise steps.
        if (kernel_.sampling_index >= 0) return false;
        kernel_.rotation_index = index;
        return true;
      case kElastic:
      case kAffine:
      case kWarp:
        if (!has_input_levels) return false;
        kernel_.sampling_index = index;
        if (kind == kElastic) CreateElasticFields(index);
        return true;
      case kBlur:
      case kSharpness:
        if (!is_first) return false;
        kernel_.sampling_index = index;
        SumColumns(index);
        return true;
      case kColour:
        if (has_input_levels) Reduce(index, ContrastStatistic());
        return has_input_levels;
      case kReinhard:
        if (has_input_levels) Reduce(index, ReinhardStatistic{plan_.target.reinhard});
        return has_input_levels;
      case kMacenko:
        if (has_input_levels) EstimateStains(index);
        return has_input_levels;
      default: return true;
    }
  }

  template <typename Kernel>
  void Launch(int64_t middle_count, int64_t inner_count, const Kernel& kernel) const {
    LaunchKernel(pixels_.device(), tile_count_, middle_count, inner_count, kernel);
  }

  template <typename T>
  T* Allocate(int64_t count_per_tile) {
    const int64_t byte_count = tile_count_ * count_per_tile * int64_t{sizeof(T)};
    return static_cast<T*>(
        buffers_.emplace_back(at::empty({byte_count}, pixels_.options())).data_ptr());
  }

  void SumColumns(int step_index) {
    auto* sums = Allocate<uint16_t>(3 * input_.pixel_count);
    Launch(input_.size.height, 3 * input_.size.width, ColumnSumKernel{input_, step_index, sums});
    kernel_.column_sums = sums;
  }

  void CreateElasticFields(int step_index) {
    const ElasticGrid& grid = plan_.elastic_grid;
    const int row_count = grid.rows.cell_count;
    const int column_count = grid.columns.cell_count;
    auto* fields = Allocate<Displacement>(grid.GetCellCount());
    auto* transposed = Allocate<Displacement>(grid.GetCellCount());
    const ElasticSmoothing& smoothing = plan_.elastic_smoothing;
    Launch(1, 1, ElasticNoiseKernel{input_, step_index, grid, fields});
    Launch(row_count, column_count,
           ElasticSmoothingKernel{fields, transposed, row_count, column_count, smoothing});
    Launch(column_count, row_count,
           ElasticSmoothingKernel{transposed, fields, column_count, row_count, smoothing});
    kernel_.fields = fields;
  }

  template <typename Statistic>
  void Reduce(int step_index, const Statistic& statistic) {
    // Both stages are sequential loops, so they get about equal lengths.
    const int part_count = static_cast<int>(std::sqrt(input_.pixel_count));
    const PartialSumKernel<Statistic> parts{input_, step_index, part_count,
                                            Allocate<typename Statistic::Sum>(part_count)};
    Launch(1, part_count, parts);
    Launch(1, 1, TotalSumKernel<Statistic>{parts, statistic});
  }

  void EstimateStains(int step_index) {
    auto* estimators = Allocate<MacenkoEstimator>(1);
    Reduce(step_index, MacenkoStatistic{estimators});
    const at::Tensor keys =
        at::empty({2 * tile_count_, input_.pixel_count}, pixels_.options().dtype(at::kFloat));
    const int64_t top_count = MacenkoEstimator::GetTailRank(input_.pixel_count) + 1;
    for (int pass_index = 0; pass_index < MacenkoEstimator::kTailPassCount; ++pass_index) {
      const MacenkoKeyKernel pass{input_, step_index, pass_index, estimators,
                                  keys.data_ptr<float>()};
      Launch(1, input_.pixel_count, pass);
      const at::Tensor top_keys = std::get<0>(at::topk(keys, top_count)).contiguous();
      Launch(1, 1,
             MacenkoTailKernel{pass, top_keys.data_ptr<float>(), top_count, plan_.target.macenko});
    }
  }

  const ViewPlan& plan_;
  const at::Tensor pixels_;
  const int64_t tile_count_;
  const ViewKernelInput input_;
  ViewPassKernel kernel_;
  std::vector<at::Tensor> buffers_;
};

// Calls `function` with the FormattedTiles at `data`.
template <typename Function>
void VisitTiles(std::byte* data, PixelFormat format, ImageSize size, Function function) {
  const auto visit = [&]<typename T>(T) {
    function(FormattedTiles<T>{reinterpret_cast<T*>(data), static_cast<int>(size.pixels()),
                               format.is_channels_first});
  };
  switch (format.dtype) {
    case DType::kFloat16: return visit(c10::Half());
    case DType::kBFloat16: return visit(c10::BFloat16());
    case DType::kFloat32: return visit(0.F);
    case DType::kFloat64: return visit(0.0);
    default: return visit(uint8_t{0});
  }
}

}  // namespace

void RunViewPasses(const ViewPlan& plan, const at::Tensor& pixels, const at::Tensor& output) {
  at::Tensor source = pixels;
  for (int step_index = 0; step_index < std::ssize(plan.step_kinds);) {
    ViewPass pass(plan, source, step_index);
    step_index = pass.AddSteps();
    const bool is_last = step_index == std::ssize(plan.step_kinds);
    source = is_last ? output : at::empty(pixels.sizes(), pixels.options());
    pass.Run(source);
  }
}

at::Tensor ReadFormattedTiles(std::byte* source, PixelFormat format, const at::Tensor& pixels) {
  at::Tensor is_invalid;
  if (IsFloat(format.dtype)) is_invalid = at::zeros({pixels.size(0)}, pixels.options());
  VisitTiles(source, format, GetImageSize(pixels), [&]<typename T>(FormattedTiles<T> tiles) {
    LaunchKernel(
        pixels.device(), pixels.size(0), 1, tiles.pixel_count,
        ReadFormatKernel<T>{tiles, pixels.data_ptr<uint8_t>(),
                            is_invalid.defined() ? is_invalid.data_ptr<uint8_t>() : nullptr});
  });
  return is_invalid;
}

void WriteFormattedTiles(const at::Tensor& pixels, PixelFormat format, std::byte* destination) {
  VisitTiles(destination, format, GetImageSize(pixels), [&]<typename T>(FormattedTiles<T> tiles) {
    LaunchKernel(pixels.device(), pixels.size(0), 1, tiles.pixel_count,
                 WriteFormatKernel<T>{pixels.data_ptr<uint8_t>(), tiles});
  });
}

at::Tensor ResizeTiles(const at::Tensor& pixels, ImageSize size) {
  if (GetImageSize(pixels) == size) return pixels;
  at::Tensor output = at::empty({pixels.size(0), size.height, size.width, 3}, pixels.options());
  LaunchKernel(pixels.device(), pixels.size(0), size.height, size.width,
               ResizeTileKernel{pixels.data_ptr<uint8_t>(), output.data_ptr<uint8_t>(),
                                GetImageSize(pixels), size});
  return output;
}

}  // namespace slideaug
