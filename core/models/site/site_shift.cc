#include "core/models/site/site_shift.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/models/diffusion/basis.h"
#include "core/models/diffusion/fused_denoiser.h"
#include "core/ops/noise.h"
#include "core/ops/row_host.h"
#include "core/ops/rows.h"
#include "core/runtime/aten.h"
#include "core/runtime/device_executor.h"
#include "core/runtime/tensors.h"

namespace slideaug {
namespace {

class FusedSiteDenoiser final : public FusedDenoiser {
 public:
  FusedSiteDenoiser(const at::Tensor& factor, Standardization standardization)
      : rank_(factor.size(0)),
        layer_(MakeRowLayer(factor.t())),
        standardization_(std::move(standardization)) {}

  // The constants are the bag's shift.
  std::vector<float> ComputeBagConstants(const FusedRequest& request,
                                         std::span<const float> /*view_code*/) const override {
    const float* shift = DrawShifts(request, {.row_count = 1});
    return {shift, shift + standardization_.scale.numel()};
  }

  void AugmentHostRows(const FusedRequest& request, const RowBlock& rows,
                       std::span<const float> /*view_codes*/) const override {
    const auto* scale = standardization_.scale.const_data_ptr<float>();
    if (!request.has_draw_per_row())
      return AddHostResiduals(rows, scale, request.bag_constants.data(), 0);
    for (int64_t offset = 0; offset < rows.row_count; offset += RowLayer::kBlockRowCount) {
      const RowBlock block =
          rows.Slice(offset, std::min(RowLayer::kBlockRowCount, rows.row_count - offset));
      AddHostResiduals(block, scale, DrawShifts(request, block), layer_.GetOutputStride());
    }
  }

  void AugmentDeviceRows(const FusedRequest& request, const RowBlock& rows,
                         DeviceExecutor& executor) const override {
    const at::Tensor shift = executor.AllocateStagingTensor({rows.width}, at::kFloat);
    std::ranges::copy(request.bag_constants, shift.data_ptr<float>());
    AddResiduals(rows, standardization_, executor.CopyToDevice(shift));
  }

 private:
  // Returns the shift of each row's index, in the thread's scratch memory. Only a pass's first and
  // largest block can allocate.
  const float* DrawShifts(const FusedRequest& request, const RowBlock& block) const {
    const int64_t shift_size = block.row_count * layer_.GetOutputStride();
    const int64_t noise_size = RowLayer::PadWidth(rank_);
    float* shifts =
        GetThreadScratch(shift_size + noise_size + block.row_count * layer_.GetPackedRowSize());
    float* noise = shifts + shift_size;
    float* packed_rows = noise + noise_size;
    for (int64_t offset = 0; offset < block.row_count; ++offset) {
      GenerateHostRowNoise(request.draw_key, block.GetRowIndex(offset), rank_, noise);
      for (float& value : std::span(noise, rank_)) value *= request.strength;
      layer_.PackRow(noise, offset, packed_rows);
    }
    layer_.MultiplyRows(packed_rows, block.row_count, shifts);
    return shifts;
  }

  int64_t rank_;
  RowLayer layer_;
  Standardization standardization_;
};

std::unique_ptr<const FusedDenoiser> LoadFusedDenoiser(const ModelFile& file,
                                                       const Standardization& standardization,
                                                       Placement /*placement*/) {
  return std::make_unique<FusedSiteDenoiser>(ToTensor(file.tensors.at(kShiftFactorName)),
                                             standardization);
}

absl::StatusOr<SamplingFunctionFactory> LoadSampler(const ModelFile& file, Placement placement) {
  ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ToTensors(file.tensors));
  ABSL_ASSIGN_OR_RETURN(const Basis basis, Basis::FromTensors(tensors));
  ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, kShiftFactorName, {-1, basis.mean.numel()}));
  return [factor = tensors.at(kShiftFactorName).to(placement.device)](
             Schedule schedule, int /*view_index*/) -> SamplingFunction {
    return [factor, strength = schedule.GetStrength()](const at::Tensor& /*standardized_rows*/,
                                                       const RowRandomInputs& random_inputs) {
      return (GenerateHashedRowNoise(random_inputs.draw_counters, factor.size(0)) * strength)
          .mm(factor);
    };
  };
}

}  // namespace

DenoiserArchitecture GetSiteArchitecture() {
  return {.load_sampler = LoadSampler, .has_bag_draw = true, .load_fused = LoadFusedDenoiser};
}

}  // namespace slideaug
