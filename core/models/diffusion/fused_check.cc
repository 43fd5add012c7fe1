#include "core/models/diffusion/fused_check.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/log/log.h"
#include "core/base/status.h"
#include "core/runtime/device_executor.h"
#include "core/runtime/tensors.h"

namespace slideaug {
namespace {

// Uses every tile height of a RowLayer.
constexpr int64_t kRowsPerBag = 11;
constexpr int64_t kRowCount = FusedCheck::kDrawCount * kRowsPerBag;
constexpr Schedule kSchedule{.total_step_count = 4, .executed_step_count = 3};

// The row indices continue from one bag to the next. A bag's index is both of its keys, which is
// harmless here.
RowRandomInputs CreateRandomInputs(const at::Tensor& view_codes, c10::Device device) {
  const at::Tensor row_indices = at::arange(kRowCount, at::kLong);
  const at::Tensor keys = row_indices.div(kRowsPerBag, "floor");
  const at::Tensor draw_indices = row_indices * (keys % 2) * (device.is_cpu() ? 1 : 0);
  return {.counters = at::stack({keys, row_indices}, 1).to(device),
          .conditions = at::zeros_like(keys).to(device),
          .draw_counters = at::stack({keys, draw_indices}, 1).to(device),
          .view_codes = view_codes.defined() ? view_codes.to(device) : view_codes};
}

}  // namespace

FusedCheck::FusedCheck(const SamplingFunctionFactory& reference, Standardization standardization,
                       const at::Tensor& view_codes)
    : reference_(reference(kSchedule, 0)), standardization_(std::move(standardization)) {
  const at::Tensor& scale = standardization_.scale;
  const at::Tensor noise =
      at::randn({kRowCount, scale.numel()}, at::detail::createCPUGenerator(1), at::kFloat);
  rows_ = standardization_.mean + scale * noise.to(scale.device());
  if (!view_codes.defined()) return;
  view_codes_ = at::empty({kRowCount, view_codes.size(1)}, at::kFloat);
  for (int64_t row_index = 0; row_index < kRowCount; ++row_index) {
    const int64_t bag_index = row_index / kRowsPerBag;
    view_codes_[row_index] =
        view_codes[HasDrawPerRow(bag_index) ? row_index % view_codes.size(0) : bag_index];
  }
}

void FusedCheck::ReplaceRowsWithOutputs() {
  // A pass at the strength of kSchedule keeps a quarter of the noise.
  for (int pass_index = 0; pass_index < 2; ++pass_index)
    rows_ = ComputeExpectedRows(rows_).to(at::kFloat);
}

double FusedCheck::MeasureError(const FusedDenoiser& denoiser, DType dtype,
                                DeviceExecutor& executor) const {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const at::Tensor input = rows_.to(ToScalarType(dtype));
  const at::Tensor expected = ComputeExpectedRows(input);
  const at::Tensor rounded = expected.to(input.scalar_type());
  if (!rounded.isfinite().all().item<bool>()) return 0;  // The features do not fit in `dtype`.

  const absl::StatusOr<double> error =
      ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&]() -> absl::StatusOr<double> {
        const at::Tensor actual = input.clone();
        if (!AugmentRows(denoiser, dtype, actual, executor)) return kInfinity;
        const auto measure_distance = [&](const at::Tensor& rows) {
          return (rows - expected).norm().item<double>();
        };
        const double excess = measure_distance(actual) - 2 * measure_distance(rounded);
        return excess <= 0 ? 0 : excess / measure_distance(input);
      });
  if (!error.ok()) LOG(WARNING) << "the fused pass failed: " << error.status().message();
  return error.ok() && !std::isnan(*error) ? *error : kInfinity;
}

at::Tensor FusedCheck::ComputeExpectedRows(const at::Tensor& rows) const {
  const auto& [mean, scale, inverse_scale] = standardization_;
  const at::Tensor residuals = reference_((rows.to(at::kFloat) - mean) * inverse_scale,
                                          CreateRandomInputs(view_codes_, rows.device()));
  return rows + residuals.to(at::kDouble) * scale;
}

bool FusedCheck::AugmentRows(const FusedDenoiser& denoiser, DType dtype, const at::Tensor& rows,
                             DeviceExecutor& executor) const {
  const at::Tensor faults =
      at::zeros({kRowCount, sizeof(RowFaults)}, rows.options().dtype(at::kByte));
  const RowBlock all_rows{.input = static_cast<std::byte*>(rows.data_ptr()),
                          .output = static_cast<std::byte*>(rows.data_ptr()),
                          .faults = static_cast<RowFaults*>(faults.data_ptr()),
                          .device = rows.is_cpu() ? std::nullopt : std::optional(rows.device()),
                          .dtype = dtype,
                          .width = rows.size(1),
                          .row_count = kRowCount};
  const int64_t code_width = view_codes_.defined() ? view_codes_.size(1) : 0;
  for (int64_t bag_index = 0; bag_index < kDrawCount; ++bag_index) {
    const RowBlock bag = all_rows.Slice(bag_index * kRowsPerBag, kRowsPerBag);
    std::span<const float> codes;
    if (code_width > 0)
      codes = std::span(view_codes_[bag.first_index].data_ptr<float>(), kRowsPerBag * code_width);
    const auto key = static_cast<uint64_t>(bag_index);
    FusedRequest request{.strength = kSchedule.GetStrength(), .random_key = key, .draw_key = key};
    if (!HasDrawPerRow(bag_index))
      request.bag_constants = denoiser.ComputeBagConstants(request, codes.first(code_width));
    bag.device ? denoiser.AugmentDeviceRows(request, bag, executor)
               : denoiser.AugmentHostRows(request, bag, codes);
  }
  return !faults.any().item<bool>();
}

}  // namespace slideaug
