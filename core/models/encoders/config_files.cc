#include "core/models/encoders/config_files.h"

#include <re2/re2.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/base/status.h"

namespace slideaug {
namespace {

using nlohmann::json;

// Pillow's numbers for its filters.
constexpr int kPillowBilinear = 2;
constexpr int kPillowBicubic = 3;

constexpr double kTimmDefaultCropFraction = 0.875;

template <typename... Parts>
absl::Status MakeUnsupportedError(const Parts&... parts) {
  return MakeInvalidArgumentError(parts..., "; export this model as a .pt2 program");
}

// `read_values` may throw if a value has the wrong type.
absl::Status ReadJsonFile(const Path& path,
                          absl::FunctionRef<absl::Status(const json&)> read_values) {
  const auto read_file = [&] -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
    return read_values(json::parse(text));
  };
  return AnnotateStatus(path.string(),
                        ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, read_file));
}

absl::Status ReadTimmPooling(const std::string& pooling, EncoderSource& source) {
  if (pooling == "token") {
    source.output = EncoderOutput::kClassToken;
  } else if (pooling == "avg") {
    source.output = EncoderOutput::kPatchMean;
  } else if (pooling.empty()) {
    // Without pooling, timm returns all tokens. Virchow's authors use this concatenation.
    source.output = EncoderOutput::kClassTokenAndPatchMean;
  } else {
    return MakeUnsupportedError("global_pool must be 'token', 'avg' or empty; got '", pooling, "'");
  }
  return absl::OkStatus();
}

absl::Status ReadTimmConfig(const json& config, EncoderSource& source) {
  // Older files store these settings at the top level.
  const json preprocessing = config.value("pretrained_cfg", config);
  InputSpec& input = source.input;
  input.mean = preprocessing.value("mean", input.mean);
  input.stddev = preprocessing.value("std", input.stddev);
  input.bicubic = preprocessing.value("interpolation", "bicubic") != "bilinear";
  input.input_size = preprocessing.value("input_size", std::vector{3, 224, 224}).at(1);
  if (source.entry != nullptr) {  // The table has the architecture, and asks for timm's transform.
    const double crop_fraction = preprocessing.value("crop_pct", kTimmDefaultCropFraction);
    if (crop_fraction < 0.5 || crop_fraction > 1)
      return MakeInvalidArgumentError("crop_pct must be in [0.5, 1]; got ", crop_fraction);
    input.resize_size = static_cast<int>(std::floor(input.input_size / crop_fraction));
    return absl::OkStatus();
  }

  source.architecture = config.value("architecture", "");
  const json model_args = config.value("model_args", json::object());
  for (const auto& [key, value] : model_args.items()) {
    // These arguments are read below, visible in the weights, or irrelevant to inference. Any
    // other, such as an activation function, would silently change the features.
    if (!RE2::FullMatch(key,
                        "img_size|patch_size|in_chans|embed_dim|depth|num_heads|mlp_ratio|qkv_bias|"
                        "init_values|reg_tokens|no_embed_class|num_classes|global_pool|fc_norm|"
                        "dynamic_img_.*|.*drop.*"))
      return MakeUnsupportedError("model_args sets ", key, ", which is not supported");
  }
  // This identifies a renamed copy of GigaPath, whose file does not state its crop.
  source.has_gigapath_architecture = source.architecture == "vit_giant_patch14_dinov2" &&
                                     model_args.value("patch_size", json()) == 16;
  if (model_args.contains("img_size") && model_args["img_size"].is_number())
    input.input_size = model_args["img_size"];
  source.transformer.head_count = model_args.value("num_heads", 0);
  const json pooling = model_args.value("global_pool", config.value("global_pool", json()));
  return pooling.is_null() || source.IsProgram() ? absl::OkStatus()
                                                 : ReadTimmPooling(pooling, source);
}

absl::Status ReadTransformersConfig(const json& root, EncoderSource& source) {
  const std::string model_type = root.at("model_type");
  if (!RE2::FullMatch(model_type, "vit|dinov2(_with_registers)?|clip(_vision_model)?")) {
    return MakeUnsupportedError(
        "model_type must be vit, dinov2, dinov2_with_registers or clip; got '", model_type, "'");
  }
  if (root.contains("auto_map") && source.entry == nullptr)
    return MakeUnsupportedError("auto_map names Python code, which defines the network");
  const bool is_clip = model_type.starts_with("clip");
  const json config = root.value("vision_config", root);
  // The defaults are those of the configuration classes, whose values a file may omit.
  const std::string activation = config.value("hidden_act", is_clip ? "quick_gelu" : "gelu");
  if (activation != "gelu" && activation != "quick_gelu")
    return MakeUnsupportedError("hidden_act must be gelu or quick_gelu; got '", activation, "'");
  const double default_epsilon = model_type == "vit" ? 1e-12 : 1e-6;
  source.transformer = {
      .head_count = config.value("num_attention_heads", 12),
      .layer_norm_epsilon = config.value("layer_norm_eps", is_clip ? 1e-5 : default_epsilon),
      .activation = activation == "quick_gelu" ? TransformerSpec::Activation::kQuickGelu
                                               : TransformerSpec::Activation::kGelu,
      .antialiases_positions = model_type == "dinov2_with_registers"};
  source.is_transformers_model = true;
  source.output = EncoderOutput::kClassToken;
  source.input.input_size = config.value("image_size", 224);
  return absl::OkStatus();
}

// `size` is a number, or an object with a height and a width.
absl::StatusOr<int> ReadSquareSize(std::string_view key, const json& size) {
  if (size.is_number()) return size.get<int>();
  if (size.is_object() && size.contains("height") && size["height"] == size.value("width", json()))
    return size["height"].get<int>();
  return MakeUnsupportedError(key, " must describe a square; got ", size.dump());
}

absl::Status ReadImageProcessor(const json& config, InputSpec& input) {
  const std::string type =
      config.value("image_processor_type", config.value("feature_extractor_type", "ViT"));
  std::string family;
  if (!RE2::FullMatch(type, "(ViT|Bit|CLIP)(?:ImageProcessor(?:Fast|Pil)?|FeatureExtractor)?",
                      &family)) {
    return MakeUnsupportedError("the image processor must be ViT's, Bit's or CLIP's; got '", type,
                                "'");
  }
  const bool is_vit = family == "ViT";
  const int filter = config.value("resample", is_vit ? kPillowBilinear : kPillowBicubic);
  if (filter != kPillowBilinear && filter != kPillowBicubic)
    return MakeUnsupportedError("resample must be 2 (bilinear) or 3 (bicubic); got ", filter);
  if (!config.value("do_resize", true) || !config.value("do_rescale", true) ||
      std::abs(config.value("rescale_factor", 1.0 / 255) * 255 - 1) > 1e-6)
    return MakeUnsupportedError("do_resize and do_rescale must be true, and rescale_factor 1/255");
  input.bicubic = filter == kPillowBicubic;
  input.reference = InputSpec::Reference::kTransformers;
  if (config.value("do_normalize", true)) {
    input.mean = config.value("image_mean", input.mean);
    input.stddev = config.value("image_std", input.stddev);
  } else {
    input.SetNormalization({{0, 0, 0}, {1, 1, 1}});
  }

  const json size = config.value("size", json(224));
  const json short_side = size.is_object() ? size.value("shortest_edge", json()) : json();
  input.keeps_aspect_ratio = !short_side.is_null() || (size.is_number() && !is_vit);
  ABSL_ASSIGN_OR_RETURN(input.resize_size,
                        ReadSquareSize("size", short_side.is_null() ? size : short_side));
  input.input_size = input.resize_size;
  // Some files hold null for an option that is not set.
  if (const json crops = config.value("do_center_crop", json());
      crops.is_null() ? !is_vit : crops == true) {
    ABSL_ASSIGN_OR_RETURN(input.input_size,
                          ReadSquareSize("crop_size", config.value("crop_size", json(224))));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadModelConfig(const Path& path, EncoderSource& source) {
  return ReadJsonFile(path, [&](const json& config) {
    // A timm model that `transformers` wraps has both keys.
    const bool is_timm_config = !config.contains("model_type") || config.contains("architecture");
    if (is_timm_config) return ReadTimmConfig(config, source);
    return source.IsProgram() ? absl::OkStatus() : ReadTransformersConfig(config, source);
  });
}

absl::Status ReadPreprocessorConfig(const Path& path, InputSpec& input) {
  return ReadJsonFile(path, [&](const json& config) { return ReadImageProcessor(config, input); });
}

}  // namespace slideaug
