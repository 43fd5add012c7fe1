#include "core/models/views/device_views.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <unordered_map>
#include <utility>

#include "absl/base/no_destructor.h"
#include "core/base/status.h"
#include "core/io/images/synthetic.h"
#include "core/ops/images.h"

namespace slideaug {
namespace {

// The steps of `view` that at least one tile has selected.
std::vector<StepKind> ListUsedSteps(const View& view,
                                    std::span<const std::vector<SelectedStep>> tile_steps) {
  std::vector<StepKind> kinds;
  for (const ViewStep& step : view.steps()) {
    const auto has_step = [&](const std::vector<SelectedStep>& steps) {
      return std::ranges::contains(steps, step.kind, &SelectedStep::kind);
    };
    if (std::ranges::any_of(tile_steps, has_step)) kinds.push_back(step.kind);
  }
  return kinds;
}

// Where the outcome of a normalisation belongs.
struct Outcome {
  size_t argument_index;
  float* value;
};

absl::StatusOr<at::Tensor> RunSteps(const StainTarget& target, const View& view,
                                    std::span<const std::vector<SelectedStep>> tile_steps,
                                    const at::Tensor& pixels, const DeviceExecutor& executor,
                                    DeviceReadback& readback, at::Tensor output) {
  const std::vector<StepKind> kinds = ListUsedSteps(view, tile_steps);
  if (kinds.empty()) return output.defined() ? output.copy_(pixels) : pixels;

  const ImageSize size = GetImageSize(pixels);
  const size_t argument_count = tile_steps.size() * kinds.size();
  const at::Tensor staging_tensor = executor.AllocateStagingTensor(
      {static_cast<int64_t>(argument_count), sizeof(StepArguments)}, at::kByte);
  const std::span arguments(static_cast<StepArguments*>(staging_tensor.data_ptr()), argument_count);
  std::vector<Outcome> outcomes;
  size_t argument_index = 0;
  for (const std::vector<SelectedStep>& steps : tile_steps) {
    for (const StepKind kind : kinds) {
      StepArguments& argument = arguments[argument_index] = {};
      if (const auto step = std::ranges::find(steps, kind, &SelectedStep::kind);
          step != steps.end()) {
        ABSL_ASSIGN_OR_RETURN(argument, CreateStepArguments(*step, size));
        if (kind == StepKind::kMacenko || kind == StepKind::kReinhard)
          outcomes.push_back({argument_index, step->values.data()});
      }
      ++argument_index;
    }
  }

  ViewPlan plan{kinds, executor.CopyToDevice(staging_tensor), target};
  if (std::ranges::contains(kinds, StepKind::kElastic)) {
    plan.elastic_grid = ElasticGrid::FromImageSize(size);
    plan.elastic_smoothing = ElasticGrid::CreateSmoothing(size);
  }
  if (!output.defined()) output = at::empty(pixels.sizes(), pixels.options());
  RunViewPasses(plan, pixels, output);
  if (outcomes.empty()) return output;
  readback.AddTensor(
      plan.arguments, executor, [outcomes = std::move(outcomes)](const at::Tensor& host_tensor) {
        const auto* results = static_cast<const StepArguments*>(host_tensor.const_data_ptr());
        for (const auto [index, value] : outcomes) *value = results[index].is_selected ? 1 : 0;
        return absl::OkStatus();
      });
  return output;
}

// Compares the passes with the host's kernels on a synthetic tile, and waits for the device.
absl::Status CompareWithHost(const View& view, const DeviceExecutor& executor) {
  constexpr double kMaxMeanDifference = 1;  // In levels of 255.
  RgbImage image = GenerateSyntheticTissue({64, 64}, 0);
  std::vector<float> parameters = DrawViewParameters(view, 1, 0, {.is_square = true});
  const std::array tile_steps = {ListSelectedSteps(view, parameters)};
  DeviceReadback readback;
  ABSL_ASSIGN_OR_RETURN(const at::Tensor pixels,
                        RunSteps({}, view, tile_steps, UploadImages({{&image}}, executor), executor,
                                 readback, /*output=*/{}));
  const at::Tensor actual = executor.CopyToHost({pixels})[0].to(at::kFloat);
  ABSL_RETURN_IF_ERROR(ViewRenderer().ApplySteps(tile_steps[0], image));
  const auto difference = actual.sub(ViewImageAsTensor(image)).abs().mean().item<double>();
  if (difference <= kMaxMeanDifference) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("view '", view.GetShortName(), "' on ", executor.device().str(),
                   " differs from the CPU's by ", difference,
                   " levels on average; pass the tiles in host memory"));
}

// The first call for a device checks every step, and the fused passes of the preset `composed`.
absl::Status CheckDevice(const DeviceExecutor& executor) {
  static absl::Mutex mutex;
  static absl::NoDestructor<std::unordered_map<c10::Device, absl::Status>> status_by_device;
  const absl::MutexLock lock(mutex);
  if (status_by_device->contains(executor.device())) return status_by_device->at(executor.device());
  ABSL_ASSIGN_OR_RETURN(View view, View::FromText("composed"));
  absl::Status status = CompareWithHost(view, executor);
  for (const StepInfo& step : ListStepInfos()) {
    ABSL_ASSIGN_OR_RETURN(view, View::FromText(step.name));
    if (!view.HasStyle()) status.Update(CompareWithHost(view, executor));
  }
  return (*status_by_device)[executor.device()] = status;
}

}  // namespace

std::vector<uint64_t> DeriveTileKeys(const ViewRenderer& renderer, const at::Tensor& pixels,
                                     const DeviceExecutor& executor) {
  const std::optional<uint64_t> common_key = renderer.GetCommonTileKey();
  std::vector<uint64_t> keys(pixels.size(0), common_key.value_or(0));
  if (common_key) return keys;
  const at::Tensor host_pixels = executor.CopyToHost({pixels})[0];
  ConstPixelSpan tile(host_pixels.const_data_ptr<uint8_t>(), GetImageSize(pixels));
  for (uint64_t& key : keys) {
    key = renderer.DeriveTileKey(tile);
    tile.data += tile.byte_count();
  }
  return keys;
}

absl::StatusOr<at::Tensor> ApplyStepsOnDevice(ViewRenderer& renderer, const View& view,
                                              std::span<const std::vector<SelectedStep>> tile_steps,
                                              const at::Tensor& pixels,
                                              const DeviceExecutor& executor,
                                              DeviceReadback& readback, at::Tensor output) {
  ABSL_RETURN_IF_ERROR(CheckDevice(executor));
  ABSL_ASSIGN_OR_RETURN(const StainTarget target, renderer.GetStainTarget());
  return RunSteps(target, view, tile_steps, pixels, executor, readback, std::move(output));
}

}  // namespace slideaug
