#include "client/trainer/tiles/tile_augmentation.h"

#include <cmath>
#include <random>
#include <ranges>
#include <string_view>

#include "absl/strings/numbers.h"
#include "client/trainer/experiment/description.h"
#include "client/trainer/tiles/view_description.h"
#include "core/api/view_text.h"
#include "core/base/digest.h"
#include "core/base/random.h"
#include "core/io/images/codec.h"
#include "core/io/images/transforms.h"
#include "core/io/weights/sha256.h"

namespace slideaug::trainer {

namespace {

// Part of the seed contract: this string is hashed into random keys and must not change.
constexpr std::string_view kStylesKeyName = "styles";

// The method "default". docs/evidence.md has the comparison that selected it. It needs no rotation
// step, because every random crop is rotated and flipped.
constexpr std::string_view kDefaultViewText =
    "warp+stain@shift=-0.05..0.05+hsv+colour@brightness=0.85..1.15@contrast=0.75..1.25"
    "+sharpness";
constexpr int kDefaultTestViewCount = 8;

// A classifier that is trained only on stylised tiles performs poorly on unmodified tiles.
constexpr const char* kDefaultStyleProbability = "0.5";
constexpr int kMaxStyleShortSide = 256;
constexpr int64_t kMaxStylesPerRequest = 8;
constexpr int kMaxTestViewCount = 64;

absl::StatusOr<Tile> ReadStyleImage(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(RgbImage image, ReadImage(path));
  return Tile::Raw(DownscaleImage(std::move(image), kMaxStyleShortSide));
}

absl::StatusOr<double> ParseProbability(const std::string& text) {
  double probability = 0;
  if (!absl::SimpleAtod(text, &probability) || std::isnan(probability) || probability <= 0 ||
      probability > 1)
    return MakeInvalidArgumentError("share must be in (0, 1]; got '", text, "'");
  return probability;
}

absl::StatusOr<int> ParseIntegerSetting(const AugmentationSpec& spec, const std::string& name,
                                        int default_value) {
  const std::string text = spec.GetOption(name, absl::StrCat(default_value));
  if (int value = 0; absl::SimpleAtoi(text, &value)) return value;
  return MakeInvalidArgumentError(name, " must be an integer; got '", text, "'");
}

absl::StatusOr<View> ExtractNormalizationView(const View& view) {
  std::vector<ViewStep> steps(std::from_range, view.steps());
  std::erase_if(steps, [](const ViewStep& step) {
    return step.probability < 1 ||
           (step.kind != StepKind::kMacenko && step.kind != StepKind::kReinhard);
  });
  return steps.empty() ? View::kOriginal : View::FromText(FormatViewSteps(steps));
}

}  // namespace

absl::StatusOr<View> GetTileMethodView(const AugmentationSpec& spec) {
  if (spec.name == "none") return View::kOriginal;
  return AnnotateStatus("--augment takes none, default or a view",
                        View::FromText(spec.name == "default" ? kDefaultViewText : spec.name));
}

absl::Status TileAugmentation::ParseSettings(const AugmentationSpec& spec, const TilesArgs& args) {
  ABSL_ASSIGN_OR_RETURN(const View view, GetTileMethodView(spec));
  request_options_.view = view;
  ABSL_ASSIGN_OR_RETURN(normalization_view_, ExtractNormalizationView(view));
  // "share" would leave some training tiles unnormalized.
  const bool supports_share = spec.name != "none" && normalization_view_ == View::kOriginal;
  if (view.HasStyle()) {
    ABSL_RETURN_IF_ERROR(
        supports_share
            ? spec.ValidateSettings(
                  {"amount", "share", "styles", "model", "content-size", "test-views"})
            : spec.ValidateSettings({"amount", "styles", "model", "content-size", "test-views"}));
    request_options_.model = spec.GetOption("model", args.experiment.model_name);
    request_options_.alpha = spec.amount.value_or(1);
    ABSL_ASSIGN_OR_RETURN(request_options_.content_size,
                          ParseIntegerSetting(spec, "content-size", request_options_.content_size));
  } else {
    ABSL_RETURN_IF_ERROR(supports_share ? spec.ValidateSettings({"share", "test-views"})
                                        : spec.ValidateSettings({"test-views"}));
  }
  ABSL_ASSIGN_OR_RETURN(probability_,
                        ParseProbability(spec.GetOption(
                            "share", view == View::kStyle ? kDefaultStyleProbability : "1")));
  ABSL_ASSIGN_OR_RETURN(
      test_view_count_,
      ParseIntegerSetting(spec, "test-views", spec.name == "default" ? kDefaultTestViewCount : 0));
  if (test_view_count_ < 0 || test_view_count_ > kMaxTestViewCount) {
    return MakeInvalidArgumentError("test-views must be from 0 to ", kMaxTestViewCount, "; got ",
                                    test_view_count_);
  }
  return absl::OkStatus();
}

absl::StatusOr<TileAugmentation> TileAugmentation::Create(const AugmentationSpec& spec,
                                                          const TilesArgs& args,
                                                          const std::optional<Client>& client) {
  TileAugmentation augmentation;
  ABSL_RETURN_IF_ERROR(augmentation.ParseSettings(spec, args));
  if (spec.name == "none") return augmentation;
  TileOptions& request_options = augmentation.request_options_;
  DigestBuilder digest_builder;
  // The text of the spec does not determine these, because "default" can change between releases.
  digest_builder.AddFields(request_options.view.text(), augmentation.test_view_count_);
  if (spec.options.contains("styles")) {
    ABSL_ASSIGN_OR_RETURN(augmentation.style_paths_,
                          ListFiles(spec.GetOption("styles"), kImageExtensions));
    for (const Path& path : augmentation.style_paths_)
      augmentation.v1_signature_ += path.filename();
    ABSL_ASSIGN_OR_RETURN(const std::string styles_digest,
                          ComputeFileDigest(augmentation.style_paths_));
    digest_builder.AddFields(styles_digest);
  }
  if (request_options.view.HasNormalization() && !args.stain_reference_path.empty()) {
    ABSL_ASSIGN_OR_RETURN(RgbImage reference, ReadImage(args.stain_reference_path));
    augmentation.v1_signature_ += ComputeSha256(reference.bytes);
    digest_builder.AddFields(reference.bytes);
    request_options.reference = Tile::Raw(std::move(reference));
  }
  if (!client) return MakeInvalidArgumentError("a server is required; set --server HOST:PORT");
  augmentation.client_ = client;
  // A request with no tiles makes the server validate the options before training starts.
  TileOptions probe_options = request_options;
  if (!augmentation.style_paths_.empty()) {
    ABSL_ASSIGN_OR_RETURN(probe_options.styles.emplace_back(),
                          ReadStyleImage(augmentation.style_paths_[0]));
  }
  ABSL_ASSIGN_OR_RETURN(const v1::Accepted response,
                        augmentation.client_->StylizeTiles(std::span<Tile>(), probe_options));
  const v1::ModelInfo& model = augmentation.style_model_ = response.model();
  absl::StrAppend(&augmentation.v1_signature_, model.digest(), model.styles());
  digest_builder.AddFields(model.digest());
  if (augmentation.style_paths_.empty())
    digest_builder.AddFields(model.styles(), model.styles_digest());
  augmentation.digest_ = digest_builder.GetDigest();
  return augmentation;
}

MethodDescription TileAugmentation::DescribeMethod(const std::string& method_name) const {
  MethodDescription description{.name = method_name};
  description.AddSentences("Training tiles are randomly cropped, rotated and flipped.");
  const View& view = request_options_.view;
  if (view == View::kOriginal) {
    description.parts.emplace_back("only crops, rotations and flips");
  } else {
    description.AddPart(
        view == normalization_view_ ? "stain normalisation"
        : view.HasStyle()           ? "style transfer"
                                    : "random image changes",
        absl::StrCat("Before that, ", 100 * probability_,
                     "% of them get these steps: ", DescribeViewSteps(view),
                     view.IsRandom() ? ". The values are drawn anew for each tile." : "."));
  }
  if (view.HasStyle()) {
    description.AddSentences(absl::StrCat(
        "The style is one of ",
        style_paths_.empty() ? style_model_.styles() : std::ssize(style_paths_),
        " images. Its strength, alpha, is multiplied by ", request_options_.alpha,
        ", and tiles are stylised at a size of ", request_options_.content_size, " px."));
    description.models.push_back(DescribeServedModel(style_model_, method_name));
  }
  if (normalization_view_ != View::kOriginal) {
    description.AddSentences(absl::StrCat(
        "Validation and test tiles are normalised too. The target is ",
        request_options_.reference ? "the user's reference image." : "the built-in reference."));
  }
  if (test_view_count_ > 0) {
    description.AddPart(
        "averaged predictions",
        absl::StrCat("The prediction for a test tile is the mean over ", test_view_count_,
                     " random versions that are made like training tiles."));
  } else {
    description.AddSentences("Test tiles are not augmented.");
  }
  return description;
}

absl::Status TileAugmentation::AugmentImages(std::span<RgbImage> images,
                                             uint64_t random_key) const {
  if (!client_) return absl::OkStatus();
  TileOptions request_options = request_options_;
  request_options.randomness = {.seed = random_key, .key = std::string(kIndexOnlyTileKey)};
  for (const int64_t style_index :
       SampleRandomIndices(DeriveRandomKey(random_key, kStylesKeyName, 0), kMaxStylesPerRequest,
                           std::ssize(style_paths_))) {
    ABSL_ASSIGN_OR_RETURN(request_options.styles.emplace_back(),
                          ReadStyleImage(style_paths_[style_index]));
  }
  std::mt19937_64 generator(random_key);
  std::vector<RgbImage*> selected_images;
  for (RgbImage& image : images) {
    if (std::bernoulli_distribution(probability_)(generator)) selected_images.push_back(&image);
  }
  return RenderImages(selected_images, request_options);
}

absl::Status TileAugmentation::NormalizeImages(std::span<RgbImage> images) const {
  if (normalization_view_ == View::kOriginal) return absl::OkStatus();
  std::vector<RgbImage*> selected_images;
  for (RgbImage& image : images) selected_images.push_back(&image);
  return RenderImages(selected_images,
                      {.view = normalization_view_, .reference = request_options_.reference});
}

absl::Status TileAugmentation::RenderImages(std::span<RgbImage* const> images,
                                            const TileOptions& options) const {
  std::vector<Tile> tiles;
  for (RgbImage* image : images) tiles.push_back(Tile::Raw(std::move(*image)));
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only "none" has no client
  ABSL_RETURN_IF_ERROR(client_->StylizeTiles(tiles, options).status());
  for (auto [image, tile] : std::views::zip(images, tiles))
    *image = {tile.size, std::move(tile.bytes)};
  return absl::OkStatus();
}

}  // namespace slideaug::trainer
