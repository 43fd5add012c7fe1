#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "core/models/diffusion/denoiser_architecture.h"
#include "core/models/diffusion/fused_denoiser.h"
#include "core/ops/rows.h"
#include "core/runtime/device_executor.h"

namespace slideaug {

// A denoiser of any architecture, loaded on one device. It selects the precision, caches a sampling
// function for each schedule and view, and runs that function, as a CUDA graph if one was captured.
// It also holds the architecture's fused pass. Thread-safe.
class DenoiserNetwork {
 public:
  using SharedFunction = std::shared_ptr<const TensorFunction>;

  // Precision "auto" selects the fastest that passes FidelityCheck, or FusedCheck for a fused pass
  // on a CPU.
  static absl::StatusOr<std::unique_ptr<DenoiserNetwork>> Create(
      const DenoiserArchitecture& architecture, const ModelFile& file, std::string_view precision,
      DeviceExecutor& executor);

  int64_t width() const { return standardization_.mean.numel(); }
  const std::vector<View>& views() const { return views_; }
  const DenoiserArchitecture& architecture() const { return architecture_; }
  const std::optional<ViewInputs>& view_inputs() const { return view_inputs_; }
  const std::optional<CodeSampler>& code_sampler() const { return code_sampler_; }
  // Zero if the architecture reads no view codes.
  int64_t GetViewCodeWidth() const;
  double default_strength() const { return default_strength_; }
  Placement placement() const { return placement_; }

  const Standardization& standardization() const { return standardization_; }
  // Null if the architecture has none for this precision, or if it failed its check.
  const FusedDenoiser* fused_denoiser() const { return fused_denoiser_.get(); }

  // The rows of one pass. On a CPU their activations stay in the core's cache through all steps.
  int64_t GetMaxBatchRowCount() const;
  // Rounds `row_count` up, so that few shapes need a compiled kernel or a CUDA graph.
  int64_t GetPaddedRowCount(int64_t row_count) const;
  // Rows share a pass only if this is equal for their conditions.
  int GetFunctionIndex(int condition) const {
    return architecture_.draws_per_view > 1 || view_inputs_ ? 0 : condition;
  }

  // Captures the default schedule for every view and padded row count, unless a fused pass serves
  // it.
  void CaptureGraphs(DeviceExecutor& executor) const;

  // Keep the result until the device has run it. Creating a function waits for the device.
  SharedFunction GetFunction(Schedule schedule, int function_index, DeviceExecutor& executor) const;

  // Runs a result of GetFunction on a padded number of rows. The residual is valid until the
  // executor's next RunGraph call.
  static at::Tensor ComputeResidual(const TensorFunction& function,
                                    const at::Tensor& standardized_rows,
                                    const RowRandomInputs& random_inputs, DeviceExecutor& executor);

 private:
  // Selects the precision, and loads the weights in it.
  absl::Status LoadWeights(const ModelFile& file, std::string_view precision,
                           DeviceExecutor& executor);

  // Returns the codes of FidelityCheck::kRowCount draws, which cycle through the views. The result
  // is undefined if the architecture reads no view codes.
  at::Tensor DrawCheckCodes() const;

  SharedFunction CreateFunction(Schedule schedule, int function_index,
                                DeviceExecutor& executor) const;

  SamplingFunctionFactory factory_;
  Placement placement_;
  std::vector<View> views_;
  DenoiserArchitecture architecture_{};
  std::optional<ViewInputs> view_inputs_;
  std::optional<CodeSampler> code_sampler_;
  double default_strength_ = 0.4;
  Standardization standardization_;
  std::unique_ptr<const FusedDenoiser> fused_denoiser_;

  // Never evicted, because the graphs are keyed by these functions' addresses.
  Schedule default_schedule_;
  std::vector<SharedFunction> default_functions_;

  mutable absl::Mutex mutex_;
  mutable std::map<std::pair<Schedule, int>, SharedFunction> function_cache_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace slideaug
