#include <algorithm>
#include <cmath>
#include <iostream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "cli/commands.h"
#include "cli/model_path.h"
#include "cli/print_field.h"
#include "core/base/whitening_arrays.h"
#include "core/io/bags/bag_identity.h"
#include "core/io/images/codec.h"
#include "core/io/slides/formats.h"
#include "core/io/slides/slide.h"
#include "core/io/weights/model_file.h"
#include "core/models/style/bank.h"

namespace slideaug {
namespace {

// `array` is an Array or a StoredArray.
std::string FormatShapeAndDtype(const auto& array) {
  return absl::StrCat(absl::StrJoin(array.shape, " x "), ", ", Info(array.dtype).name);
}

struct FeatureSummary {
  int64_t non_finite_row_count = 0;
  // Over the rows that contain only finite values.
  float min_value = INFINITY;
  float max_value = -INFINITY;
};

absl::StatusOr<FeatureSummary> SummarizeFeatures(const StoredArray& features) {
  const int64_t row_bytes = features.row_bytes();
  FeatureSummary summary;
  const auto summarize_block = [&](std::string_view rows) {
    for (; !rows.empty(); rows.remove_prefix(row_bytes)) {
      const std::vector<float> values = ToFloats(features.dtype, rows.substr(0, row_bytes));
      if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
        summary.min_value = std::min(summary.min_value, std::ranges::min(values));
        summary.max_value = std::max(summary.max_value, std::ranges::max(values));
      } else {
        ++summary.non_finite_row_count;
      }
    }
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(features.bytes.ForEachBlock(row_bytes, summarize_block));
  return summary;
}

absl::Status InspectBag(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(path));
  PrintField("kind", "bag");
  PrintField("features", FormatShapeAndDtype(bag.features));
  PrintField("coords", bag.coords ? FormatShapeAndDtype(*bag.coords) : "none");
  PrintField("encoder", bag.encoder);
  std::vector<View> views(bag.views.size());
  std::ranges::transform(bag.views, views.begin(), &StoredView::view);
  PrintField("views", FormatViews(views, " "));
  for (const View& view : std::set(views.begin(), views.end())) {
    if (view.GetShortName() != view.text())
      PrintField(absl::StrCat("view ", view.GetShortName()), view.text());
  }
  ABSL_ASSIGN_OR_RETURN(const FeatureSummary summary, SummarizeFeatures(bag.features));
  if (summary.non_finite_row_count < bag.row_count())
    PrintField("values", absl::StrCat(summary.min_value, " to ", summary.max_value));
  PrintField("rows with NaN or infinity", summary.non_finite_row_count);
  ABSL_ASSIGN_OR_RETURN(const std::string key, ComputeBagKey(bag));
  ABSL_ASSIGN_OR_RETURN(const std::string v1_key, ComputeV1BagKey(bag));
  PrintField("key", key);
  PrintField("key in 0.3.0", v1_key);
  return absl::OkStatus();
}

absl::Status InspectModelFile(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const ModelFile model, ReadModelFile(path));
  for (const auto& [key, value] : model.metadata) {
    if (key == "feature_subspace") continue;  // A classifier's matrix, in Base64.
    // `training_bags` is a long space-separated list of fingerprints, so only its length is shown.
    PrintField(key,
               key == "training_bags" ? absl::StrCat(1 + std::ranges::count(value, ' ')) : value);
  }
  ABSL_ASSIGN_OR_RETURN(const std::optional<Whitening> whitening,
                        AnnotateStatus(path.string(), ReadWhitening(model.tensors)));
  if (whitening) PrintField("whitening", absl::StrCat(whitening->GetRank(), " axes"));
  size_t parameter_count = 0;
  for (const auto& [name, tensor] : model.tensors)
    parameter_count += tensor.bytes.size() / Info(tensor.dtype).size;
  PrintField("parameters", parameter_count);
  PrintField("digest", model.digest);
  return absl::OkStatus();
}

absl::Status InspectSlide(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const Slide slide, Slide::Open(path));
  const Area bounds = slide.bounds();
  PrintField("kind", "slide");
  PrintField("format", slide.vendor());
  PrintField("size", absl::StrCat(bounds.width, " x ", bounds.height));
  if (bounds.x != 0 || bounds.y != 0) PrintField("from", absl::StrCat(bounds.x, ", ", bounds.y));
  const absl::Status resolution_status = slide.ValidateResolution();
  PrintField("mpp", resolution_status.ok() ? absl::StrCat(*slide.mpp())
                                           : std::string(resolution_status.message()));
  PrintField("downsamples", absl::StrJoin(slide.downsamples(), " "));
  return absl::OkStatus();
}

absl::Status InspectImage(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const RgbImage image, ReadImage(path));
  PrintField("kind", "image");
  PrintField("size", absl::StrCat(image.size.width, " x ", image.size.height));
  return absl::OkStatus();
}

void PrintModelInfo(const v1::ModelInfo& model) {
  PrintField("name", model.name());
  PrintField("kind", absl::AsciiStrToLower(
                         absl::StripPrefix(v1::ModelKind_Name(model.kind()), "MODEL_KIND_")));
  PrintField("architecture", model.architecture());
  PrintField("width", model.width());
  PrintField("encoder", model.encoder());
  PrintField("views", absl::StrJoin(model.views(), " "));
  if (model.kind() == v1::MODEL_KIND_DENOISER) PrintField("strength", model.strength());
  if (model.kind() == v1::MODEL_KIND_STYLE) PrintField("styles", model.styles());
  PrintField("styles digest", model.styles_digest());
  if (model.has_whitening()) PrintField("whitening", "yes");
  PrintField("provenance", model.provenance());
  PrintField("device", model.device());
  PrintField("precision", model.precision());
  PrintField("digest", model.digest());
}

// An empty `model_name` selects all models.
absl::Status InspectServer(const std::string& address, const std::string& model_name,
                           const ClientOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::vector<v1::ModelInfo> models, Client(address, options).ListModels());
  std::erase_if(models, [&](const v1::ModelInfo& model) {
    return !model_name.empty() && model.name() != model_name;
  });
  if (models.empty()) {
    return absl::NotFoundError(
        absl::StrCat("the server at ", address, " has no model named '", model_name, "'"));
  }
  for (const v1::ModelInfo& model : models) {
    if (&model != &models.front()) std::cout << '\n';
    PrintModelInfo(model);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunInspectCommand(const InspectArgs& args) {
  if (!args.server_address.empty())
    return InspectServer(args.server_address, args.target, args.client);
  const Path path = args.target;
  if (IsSlide(path, kMaxTiffTilePixels)) return InspectSlide(path);
  ABSL_RETURN_IF_ERROR(AnnotateStatus(args.target, ValidateReadableFile(path)));
  if (ValidateBagExtension(path).ok()) return InspectBag(path);
  if (ValidateImageExtension(path).ok()) return InspectImage(path);
  const std::string extension = GetExtension(path);
  if (ValidateModelExtension(path).ok() || extension == ".checkpoint" ||
      extension == kStyleBankExtension) {
    return InspectModelFile(path);
  }
  return MakeInvalidArgumentError(
      args.target,
      ": the extension must be that of a bag, a slide, an image, a model or a style bank; got '",
      extension, "'");
}

}  // namespace slideaug
