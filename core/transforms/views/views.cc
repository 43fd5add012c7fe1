#include "core/transforms/views/views.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "core/base/cpu_clones.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "core/transforms/pixels/formats.h"
#include "core/transforms/pixels/scratch_image.h"
#include "core/transforms/views/warp.h"

namespace slideaug {
namespace {

// Part of the seed contract: changing it changes the elastic view for a given seed.
constexpr std::string_view kElasticStreamName = "";

absl::Status CheckTileSize(const SelectedStep& step, ImageSize size) {
  using enum StepKind;
  if (step.kind == kRotation && static_cast<int>(step.values[0]) % 2 == 1 &&
      size.width != size.height) {
    return MakeInvalidArgumentError(
        "view step 'rotation': turns must include 0 or 2 for a tile that is not square; got turns=",
        step.values[0], " for ", size.width, " x ", size.height, " pixels");
  }
  if ((step.kind == kElastic || step.kind == kAffine || step.kind == kWarp) &&
      std::max(size.width, size.height) > kMaxWarpedSide) {
    return MakeInvalidArgumentError("view step '", GetStepInfo(step.kind).name,
                                    "': a tile's sides must be at most ", kMaxWarpedSide,
                                    " pixels; got ", size.width, " x ", size.height);
  }
  return absl::OkStatus();
}

// Whether the step maps each pixel independently in floating-point arithmetic.
bool IsBlockStep(const StepArguments& step) {
  return step.kind == StepKind::kHsv || step.kind == StepKind::kHed ||
         step.kind == StepKind::kStain;
}

// Applies all of `steps` to each block while it is in the L1 cache.
SLIDEAUG_CPU_CLONES void ApplyBlockSteps(std::span<const StepArguments> steps,
                                         ConstPixelSpan source, PixelSpan destination) {
  PixelBlock block;
  for (int64_t index = 0; index < source.size.pixels(); index += PixelBlock::kPixelCount) {
    block.Load(source, index);
    for (const StepArguments& step : steps)
      step.kind == StepKind::kHsv ? block.MapLevels(step.hsv) : block.MapLevels(step.stain);
    block.Store(destination, index);
  }
}

PixelSpan CopyPixels(ConstPixelSpan source, PixelSpan destination) {
  if (source.data != destination.data)
    std::copy_n(source.data, source.byte_count(), destination.data);
  return destination;
}

void ApplyImageStep(const StepArguments& step, const StainTarget& target, ConstPixelSpan source,
                    PixelSpan destination, std::span<float> values) {
  using enum StepKind;
  switch (step.kind) {
    case kRotation: RotateAndFlip(source, step.orientation, destination); break;
    case kElastic: WarpElastic(source, step.elastic_seed, destination); break;
    case kAffine:
    case kWarp: WarpAffine(source, step.affine_map, destination); break;
    case kBlur:
    case kSharpness: ApplyFilter(source, step.filter, destination); break;
    case kColour: AdjustBrightnessAndContrast(source, step.colour.jitter, destination); break;
    case kMacenko:
      values[0] = target.macenko.NormalizeImage(CopyPixels(source, destination)) ? 1 : 0;
      break;
    case kReinhard:
      values[0] = target.reinhard.NormalizeImage(CopyPixels(source, destination)) ? 1 : 0;
      break;
    case kHed:
    case kStain:
    case kHsv:
    case kStyle: std::unreachable();
  }
}

}  // namespace

absl::StatusOr<StainTarget> EstimateStainTarget(const RgbImage& reference) {
  const std::optional<MacenkoStains> macenko = MacenkoStains::FromImage(reference);
  const std::optional<ReinhardStatistics> reinhard = ReinhardStatistics::FromImage(reference);
  if (!macenko || !reinhard)
    return MakeInvalidArgumentError("the image contains no tissue with two distinguishable stains");
  return StainTarget{*macenko, *reinhard};
}

absl::StatusOr<StepArguments> CreateStepArguments(const SelectedStep& step, ImageSize size) {
  using enum StepKind;
  ABSL_RETURN_IF_ERROR(CheckTileSize(step, size));
  const std::span<const float> values = step.values;
  StepArguments result{.kind = step.kind, .is_selected = true};
  switch (step.kind) {
    case kRotation:
      result.orientation = Orientation::FromTurns(static_cast<int>(values[0]), values[1] != 0);
      break;
    case kElastic:
      result.elastic_seed =
          DeriveRandomKey(static_cast<uint64_t>(values[0]), kElasticStreamName, 0);
      break;
    case kAffine: result.affine_map = AffineMap::FromDisplacements(size, values.first<6>()); break;
    case kWarp: result.affine_map = AffineMap::FromAngleAndZoom(size, values[0], values[1]); break;
    case kBlur: result.filter = Filter::FromSigma(values[0]); break;
    case kSharpness: result.filter = Filter::FromSharpness(values[0]); break;
    case kColour: result.colour = {{LevelMap::FromGain(values[0], /*pivot=*/0), values[1]}}; break;
    case kHsv: result.hsv = {6 * values[0], values[1]}; break;
    case kHed:
    case kStain:
      result.stain = StainJitter::FromScaleAndShift(values.first<3>(), values.last<3>());
      break;
    case kMacenko:
    case kReinhard: break;
    case kStyle: return absl::InternalError("the step 'style' requires a model");
  }
  return result;
}

absl::Status ApplyViewSteps(std::span<const SelectedStep> steps, const StainTarget& target,
                            ConstPixelSpan source, PixelSpan destination) {
  absl::InlinedVector<StepArguments, 8> arguments;
  for (const SelectedStep& step : steps) {
    ABSL_ASSIGN_OR_RETURN(arguments.emplace_back(), CreateStepArguments(step, source.size));
  }
  // A spatial step cannot work in place, so each switches between the destination and a scratch
  // image. The parity of those that remain makes the last one write to the destination.
  ScratchImage scratch(source.size);
  auto spatial_count = std::ranges::count_if(steps, IsSpatialStep, &SelectedStep::kind);
  for (auto* step = arguments.begin(); step != arguments.end();) {
    const bool is_spatial = IsSpatialStep(step->kind);
    spatial_count -= is_spatial ? 1 : 0;
    const PixelSpan output = spatial_count % 2 == 0 ? destination : scratch.GetPixels();
    if (is_spatial && source.data == output.data) source = CopyPixels(source, scratch.GetPixels());
    if (auto* end = std::find_if_not(step, arguments.end(), IsBlockStep); end != step) {
      ApplyBlockSteps({std::exchange(step, end), end}, source, output);
    } else {
      ApplyImageStep(*step, target, source, output, steps[step - arguments.begin()].values);
      ++step;
    }
    source = output;
  }
  CopyPixels(source, destination);
  return absl::OkStatus();
}

}  // namespace slideaug
