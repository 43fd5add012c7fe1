#include "client/trainer/tiles/view_description.h"

#include <ranges>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace slideaug::trainer {

namespace {

std::string_view DescribeStepKind(StepKind kind) {
  switch (kind) {
    case StepKind::kRotation: return "quarter turns and mirroring";
    case StepKind::kElastic: return "elastic deformation";
    case StepKind::kAffine: return "affine deformation";
    case StepKind::kBlur: return "Gaussian blur";
    case StepKind::kColour: return "a change of brightness and contrast";
    case StepKind::kHed:
    case StepKind::kStain: return "a change of the haematoxylin, eosin and DAB concentrations";
    case StepKind::kMacenko: return "Macenko's stain normalisation";
    case StepKind::kReinhard: return "Reinhard's colour normalisation";
    case StepKind::kStyle: return "transfer of the colours and texture of a style image";
    case StepKind::kHsv: return "a change of hue and saturation";
    case StepKind::kSharpness: return "blurring or sharpening";
    case StepKind::kWarp: return "rotation and zoom";
  }
  std::unreachable();
}

}  // namespace

std::string DescribeViewSteps(const View& view) {
  return absl::StrJoin(view.steps(), "; ", [](std::string* text, const ViewStep& step) {
    std::vector<std::string> details;
    if (step.probability < 1) details.push_back(absl::StrCat("probability ", step.probability));
    for (const auto& [setting, range] :
         std::views::zip(GetStepInfo(step.kind).settings, step.ranges)) {
      details.push_back(absl::StrCat(setting.name, " ", range.low));
      if (range.high != range.low) absl::StrAppend(&details.back(), " to ", range.high);
    }
    text->append(DescribeStepKind(step.kind));
    if (!details.empty()) absl::StrAppend(text, " (", absl::StrJoin(details, ", "), ")");
  });
}

}  // namespace slideaug::trainer
