#include "core/models/diffusion/denoiser_network.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "core/api/requests.h"
#include "core/api/view_parameters.h"
#include "core/base/status.h"
#include "core/models/diffusion/basis.h"
#include "core/models/diffusion/fidelity_check.h"
#include "core/models/diffusion/fused_check.h"
#include "core/runtime/tensors.h"

namespace slideaug {
namespace {

constexpr size_t kMaxCachedFunctionCount = 128;
constexpr int64_t kMinGpuRowCount = 256;
// A fused pass with a larger error is not used: in a reduced precision, and in float32.
constexpr double kMaxFusedError = 0.05;
constexpr double kMaxFloatFusedError = 0.001;

// The arguments of a TensorFunction, which must all be defined.
std::vector<at::Tensor> PackInputs(const at::Tensor& rows, const RowRandomInputs& random_inputs) {
  std::vector inputs = {rows, random_inputs.counters, random_inputs.conditions,
                        random_inputs.draw_counters};
  if (random_inputs.view_codes.defined()) inputs.push_back(random_inputs.view_codes);
  return inputs;
}

RowRandomInputs UnpackRandomInputs(std::span<const at::Tensor> inputs) {
  return {inputs[1], inputs[2], inputs[3], inputs.size() > 4 ? inputs[4] : at::Tensor()};
}

}  // namespace

absl::StatusOr<std::unique_ptr<DenoiserNetwork>> DenoiserNetwork::Create(
    const DenoiserArchitecture& architecture, const ModelFile& file, std::string_view precision,
    DeviceExecutor& executor) {
  auto network = std::make_unique<DenoiserNetwork>();
  network->architecture_ = architecture;
  ABSL_ASSIGN_OR_RETURN(network->views_, ReadModelViews(file));
  if (const auto strength = file.metadata.find("strength");
      strength != file.metadata.end() &&
      !absl::SimpleAtod(strength->second, &network->default_strength_)) {
    return MakeInvalidArgumentError("metadata 'strength' must be a number; got '", strength->second,
                                    "'");
  }

  ABSL_RETURN_IF_ERROR(network->LoadWeights(file, precision, executor));

  const int view_count = std::max<int>(1, network->views_.size());
  network->default_schedule_ =
      Schedule::Create(network->default_strength_, BagOptions().steps).value_or(Schedule());
  if (network->default_schedule_.executed_step_count > 0) {
    for (int index = 0; index <= network->GetFunctionIndex(view_count - 1); ++index) {
      network->default_functions_.push_back(
          network->CreateFunction(network->default_schedule_, index, executor));
    }
  }
  return network;
}

int64_t DenoiserNetwork::GetViewCodeWidth() const {
  if (view_inputs_) return view_inputs_->encoder.code_width();
  return code_sampler_ ? code_sampler_->code_width : 0;
}

at::Tensor DenoiserNetwork::DrawCheckCodes() const {
  if (GetViewCodeWidth() == 0) return {};
  const at::Tensor codes = at::zeros({FidelityCheck::kRowCount, GetViewCodeWidth()}, at::kFloat);
  for (int row_index = 0; row_index < FidelityCheck::kRowCount; ++row_index) {
    const std::span code(codes[row_index].data_ptr<float>(), codes.size(1));
    if (code_sampler_) {
      code_sampler_->draw_code(/*draw_key=*/0, row_index, code);
      continue;
    }
    const int view_index = row_index % static_cast<int>(views_.size());
    const View& view = views_[view_index];
    std::vector<float> parameters = DrawViewParameters(view, /*random_key=*/0, row_index,
                                                       {.style_count = view_inputs_->style_count});
    view_inputs_->encoder.EncodeParameters(view, view_index, parameters, code);
  }
  return codes;
}

absl::Status DenoiserNetwork::LoadWeights(const ModelFile& file, std::string_view precision,
                                          DeviceExecutor& executor) {
  const c10::Device device = executor.device();
  ABSL_ASSIGN_OR_RETURN(factory_, architecture_.load_sampler(file, {device}));
  if (architecture_.load_view_inputs != nullptr) {
    ABSL_ASSIGN_OR_RETURN(view_inputs_, architecture_.load_view_inputs(file));
  }
  if (architecture_.load_code_sampler != nullptr) {
    ABSL_ASSIGN_OR_RETURN(code_sampler_, architecture_.load_code_sampler(file));
  }
  const Basis basis{ToTensor(file.tensors.at("mean")), ToTensor(file.tensors.at("scale"))};
  standardization_ = {basis.mean.to(device), basis.scale.to(device),
                      basis.ComputeInverseScale().to(device)};
  const at::Tensor view_codes = DrawCheckCodes();

  std::optional<FusedCheck> fused_check;
  if (architecture_.load_fused != nullptr) {
    fused_check.emplace(factory_, standardization_, view_codes);
    if (!architecture_.has_training_statistics) fused_check->ReplaceRowsWithOutputs();
  }
  std::optional<FidelityCheck> check;
  const auto meets_tolerance = [&](Placement placement) {
    if (fused_check && device.is_cpu()) {
      // A CPU's fused pass has no half precision.
      return !at::isReducedFloatingType(placement.dtype) &&
             fused_check->MeasureError(*architecture_.load_fused(file, standardization_, placement),
                                       DType::kFloat32,
                                       executor) < FidelityCheck::kMaxRelativeError;
    }
    if (!check) {
      check.emplace(factory_, standardization_.scale,
                    std::max<int>(1, views_.size()) * architecture_.draws_per_view, view_codes);
    }
    const auto candidate = architecture_.load_sampler(file, placement);
    return candidate.ok() && check->MeetsTolerance(*candidate);
  };
  ABSL_ASSIGN_OR_RETURN(
      placement_,
      ChoosePlacement(device, precision, architecture_.int8_group_count, meets_tolerance));
  const Placement int16_placement{.dtype = at::kShort};
  if (architecture_.has_int16_pass && precision == "auto" && placement_ == Placement{at::kCPU} &&
      meets_tolerance(int16_placement))
    placement_ = int16_placement;

  if (fused_check) fused_denoiser_ = architecture_.load_fused(file, standardization_, placement_);
  if (fused_check && fused_denoiser_) {
    double error = 0;
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16})
      error = std::max(error, fused_check->MeasureError(*fused_denoiser_, dtype, executor));
    if (error > (placement_ == Placement{device} ? kMaxFloatFusedError : kMaxFusedError)) {
      LOG(WARNING) << "the fused pass of a " << file.GetMetadata("architecture") << " model in "
                   << GetPrecisionName(placement_) << " has a relative error of " << error
                   << ", so the model runs as separate, slower operations";
      fused_denoiser_ = nullptr;
      if (placement_ == int16_placement) placement_ = {device};
    }
  }
  if (placement_ != Placement{device} && placement_ != int16_placement) {
    factory_ = nullptr;  // Frees the float32 weights first.
    ABSL_ASSIGN_OR_RETURN(factory_, architecture_.load_sampler(file, placement_));
  }
  return absl::OkStatus();
}

int64_t DenoiserNetwork::GetMaxBatchRowCount() const {
  return placement_.device.is_cuda() ? 4096 : 256;
}

int64_t DenoiserNetwork::GetPaddedRowCount(int64_t row_count) const {
  if (placement_.device.is_cpu()) return (row_count + 15) / 16 * 16;
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(row_count, kMinGpuRowCount)));
}

void DenoiserNetwork::CaptureGraphs(DeviceExecutor& executor) const {
  if (fused_denoiser_) return;
  const at::TensorOptions options = standardization_.mean.options();
  const at::TensorOptions index_options = options.dtype(at::kLong);
  // Largest first, so that the smaller graphs reuse its memory.
  for (int64_t row_count = GetMaxBatchRowCount(); row_count >= kMinGpuRowCount; row_count /= 2) {
    const std::vector<at::Tensor> inputs = PackInputs(
        at::zeros({row_count, width()}, options),
        {.counters = at::zeros({row_count, 2}, index_options),
         .conditions = at::zeros({row_count}, index_options),
         .draw_counters = at::zeros({row_count, 2}, index_options),
         .view_codes = GetViewCodeWidth() > 0 ? at::zeros({row_count, GetViewCodeWidth()}, options)
                                              : at::Tensor()});
    for (const SharedFunction& function : default_functions_)
      executor.CaptureGraph({function.get(), row_count}, inputs, *function);
  }
}

at::Tensor DenoiserNetwork::ComputeResidual(const TensorFunction& function,
                                            const at::Tensor& standardized_rows,
                                            const RowRandomInputs& random_inputs,
                                            DeviceExecutor& executor) {
  return executor.RunGraph({&function, standardized_rows.size(0)},
                           PackInputs(standardized_rows, random_inputs), function)[0];
}

DenoiserNetwork::SharedFunction DenoiserNetwork::CreateFunction(Schedule schedule,
                                                                int function_index,
                                                                DeviceExecutor& executor) const {
  auto function = std::make_shared<const TensorFunction>(
      [sample = factory_(schedule, function_index)](std::span<const at::Tensor> inputs) {
        return std::vector{sample(inputs[0], UnpackRandomInputs(inputs))};
      });
  // Other executors read the function's tensors from their own streams.
  executor.SynchronizeStream();
  return function;
}

DenoiserNetwork::SharedFunction DenoiserNetwork::GetFunction(Schedule schedule, int function_index,
                                                             DeviceExecutor& executor) const {
  if (schedule == default_schedule_) return default_functions_[function_index];
  const std::pair key(schedule, function_index);
  const absl::MutexLock lock(mutex_);
  if (const auto found = function_cache_.find(key); found != function_cache_.end())
    return found->second;
  if (function_cache_.size() == kMaxCachedFunctionCount) function_cache_.clear();
  return function_cache_.emplace(key, CreateFunction(schedule, function_index, executor))
      .first->second;
}

}  // namespace slideaug
