#include "core/models/diffusion/denoiser.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/models/diffusion/correction.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

constexpr std::string_view kCorrectionPrefix = "correction.";

}  // namespace

absl::StatusOr<Denoiser> Denoiser::FromFile(const ModelFile& file) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<View> views, ReadModelViews(file));
  ABSL_RETURN_IF_ERROR(
      file.ValidateKind(kKind, views.empty() ? kArchitecture : kConditionalArchitecture));
  ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ToTensors(file.tensors));
  ABSL_ASSIGN_OR_RETURN(const Basis basis, Basis::FromTensors(tensors));
  const int64_t axis_count = basis.variance.numel();
  ABSL_RETURN_IF_ERROR(ValidateTensorShape(tensors, "gain", {kCalibrationStepCount, axis_count}));
  Denoiser denoiser{basis, ExtractByPrefix(tensors, kCorrectionPrefix), tensors.at("gain"), views};
  ABSL_RETURN_IF_ERROR(Correction::ValidateWeights(denoiser.correction, std::ssize(views)));
  const int64_t corrected_axis_count = Correction::GetAxisCount(denoiser.correction);
  if (corrected_axis_count > axis_count) {
    return MakeInvalidArgumentError("the correction network must read at most the model's ",
                                    axis_count, " axes; got ", corrected_axis_count);
  }
  return denoiser;
}

ModelFile Denoiser::ToFile() const {
  TensorMap tensors = basis.ToTensors();
  tensors["gain"] = gain;
  tensors.merge(AddNamePrefix(correction, kCorrectionPrefix));
  ModelFile file{
      .metadata = {{"kind", std::string(kKind)},
                   {"architecture",
                    std::string(views.empty() ? kArchitecture : kConditionalArchitecture)},
                   {"width", absl::StrCat(basis.mean.numel())}},
      .tensors = ToArrays(tensors)};
  WriteModelViews(views, file);
  return file;
}

at::Tensor Denoiser::InterpolateGain(int timestep) const {
  const double position =
      std::min((timestep - 1.0) * kCalibrationStepCount / kTrainingTimestepCount,
               kCalibrationStepCount - 1.0);
  const int lower_index = std::min(static_cast<int>(position), kCalibrationStepCount - 2);
  return gain[lower_index].lerp(gain[lower_index + 1], position - lower_index);
}

}  // namespace slideaug
