#include "core/models/style/style_settings.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/models/style/stylizer.h"

namespace slideaug {
namespace {

absl::Status AnnotateStyleError(int64_t style_index, const absl::Status& status) {
  if (status.ok()) return status;
  return AnnotateStatus(absl::StrCat("style ", style_index), status);
}

}  // namespace

StyleSteps StyleSteps::FromParameters(const View& view, std::span<float> parameters) {
  const std::span<const ViewStep> view_steps = view.steps();
  const auto get_position = [&](StepKind kind) {
    return std::ranges::find(view_steps, kind, &ViewStep::kind);
  };
  StyleSteps steps;
  for (const SelectedStep& step : ListSelectedSteps(view, parameters)) {
    if (step.kind == StepKind::kStyle) {
      steps.style_index = static_cast<int64_t>(step.values[0]);
      steps.alpha = step.values[1];
    } else {
      const bool is_leading = get_position(step.kind) < get_position(StepKind::kStyle);
      (is_leading ? steps.leading_steps : steps.trailing_steps).push_back(step);
    }
  }
  return steps;
}

absl::StatusOr<TileSizes> StyleSettings::ComputeTileSizes(ImageSize input_size) const {
  return stylizer->ComputeTileSizes(input_size, content_size, output_size);
}

std::vector<float> StyleSettings::DrawParameters(const View& view, uint64_t random_key,
                                                 uint64_t tile_index, ImageSize input_size) const {
  return DrawViewParameters(
      view, random_key, tile_index,
      {.is_square = input_size.width == input_size.height,
       .style_count = request_styles.empty() ? bank->size() : std::ssize(request_styles),
       .alpha = alpha});
}

std::vector<StyleSteps> StyleSettings::DrawSteps(
    const View& view, std::span<const uint64_t> random_keys, uint64_t first_index,
    ImageSize input_size, std::span<const std::span<float>> parameters) const {
  std::vector<StyleSteps> tile_steps(random_keys.size());
  for (size_t i = 0; i < random_keys.size(); ++i) {
    std::ranges::copy(DrawParameters(view, random_keys[i], first_index + i, input_size),
                      parameters[i].begin());
    tile_steps[i] = StyleSteps::FromParameters(view, parameters[i]);
  }
  return tile_steps;
}

absl::Status StyleSettings::PreprocessStyle(int64_t style_index) const {
  if (request_styles.empty()) return absl::OkStatus();
  return AnnotateStyleError(style_index, request_styles[style_index]->Preprocess());
}

absl::StatusOr<std::span<const float>> StyleSettings::GetStatistics(
    int64_t style_index, DeviceExecutor& executor) const {
  if (request_styles.empty()) return (*bank)[style_index];
  auto statistics = request_styles[style_index]->GetStatistics(*stylizer, executor);
  ABSL_RETURN_IF_ERROR(AnnotateStyleError(style_index, statistics.status()));
  return statistics;
}

}  // namespace slideaug
