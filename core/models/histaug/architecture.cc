#include "core/models/histaug/architecture.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/base/status.h"
#include "core/models/diffusion/fused_denoiser.h"
#include "core/models/histaug/host_pass.h"
#include "core/models/histaug/network.h"
#include "core/runtime/aten.h"

namespace slideaug::histaug {
namespace {

// The features that a device passes through the network at once. The MLP's activations have four
// times as many values.
constexpr int64_t kMaxDeviceValueCount = int64_t{1} << 23;

class FusedNetwork final : public FusedDenoiser {
 public:
  FusedNetwork(const Weights& weights, const Standardization& standardization, Placement placement)
      : standardization_(standardization),
        network_(weights, placement.device.is_cpu() ? Placement() : placement) {
    if (placement.device.is_cpu()) host_pass_.emplace(weights, standardization, placement);
  }

  // The keys and values of a bag cost as much as a third of one row, so each pass computes them
  // from the code, and the thread that submits the request does not.
  std::vector<float> ComputeBagConstants(const FusedRequest& /*request*/,
                                         std::span<const float> view_code) const override {
    return {view_code.begin(), view_code.end()};
  }

  void AugmentHostRows(const FusedRequest& request, const RowBlock& rows,
                       std::span<const float> view_codes) const override {
    host_pass_->AugmentRows(rows, request.has_draw_per_row() ? view_codes : request.bag_constants,
                            request.strength);
  }

  void AugmentDeviceRows(const FusedRequest& request, const RowBlock& rows,
                         DeviceExecutor& executor) const override {
    const at::Tensor staged_code =
        executor.AllocateStagingTensor({1, std::ssize(request.bag_constants)}, at::kFloat);
    std::ranges::copy(request.bag_constants, staged_code.data_ptr<float>());
    const at::Tensor code = executor.CopyToDevice(staged_code);
    const at::Tensor values = at::empty({rows.row_count, rows.width}, code.options());
    StandardizeRows(rows, standardization_, values);
    for (const at::Tensor& part : values.chunk(1 + (values.numel() - 1) / kMaxDeviceValueCount))
      network_.ComputeResiduals(part, code, request.strength);
    AddResiduals(rows, standardization_, values);
  }

 private:
  Standardization standardization_;
  Network network_;  // Unused on a CPU, except to test the path of a GPU.
  std::optional<HostPass> host_pass_;
};

std::unique_ptr<const FusedDenoiser> LoadFusedNetwork(const ModelFile& file,
                                                      const Standardization& standardization,
                                                      Placement placement) {
  if (placement.device.is_cpu() && at::isReducedFloatingType(placement.dtype)) return nullptr;
  return std::make_unique<FusedNetwork>(Weights::FromFile(file).value(), standardization,
                                        placement);
}

absl::StatusOr<SamplingFunctionFactory> LoadSampler(const ModelFile& file, Placement placement) {
  ABSL_ASSIGN_OR_RETURN(const Weights weights, Weights::FromFile(file));
  return [network = std::make_shared<const Network>(weights, placement)](
             Schedule schedule, int /*view_index*/) -> SamplingFunction {
    return [network, strength = schedule.GetStrength()](const at::Tensor& standardized_rows,
                                                        const RowRandomInputs& random_inputs) {
      network->ComputeResiduals(standardized_rows, random_inputs.view_codes, strength);
      return standardized_rows;
    };
  };
}

absl::StatusOr<CodeSampler> LoadCodeSampler(const ModelFile& file) {
  ABSL_ASSIGN_OR_RETURN(const TransformSampler sampler, TransformSampler::FromMetadata(file));
  return CodeSampler{sampler.GetCodeWidth(), std::bind_front(&TransformSampler::DrawCode, sampler)};
}

}  // namespace

DenoiserArchitecture GetArchitecture() {
  return {.load_sampler = LoadSampler,
          // int16 is faster than a mixture of int8 and float32 layers.
          .int8_group_count = 1,
          .has_bag_draw = true,
          .load_fused = LoadFusedNetwork,
          .load_code_sampler = LoadCodeSampler,
          .has_int16_pass = true,
          .has_training_statistics = false};
}

}  // namespace slideaug::histaug
