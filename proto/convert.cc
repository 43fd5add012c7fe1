#include "proto/convert.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/api/bag_key.h"
#include "core/api/session.h"
#include "core/base/retry.h"

namespace slideaug {
namespace {

constexpr auto kElementTypes = std::to_array<std::pair<DType, v1::ElementType>>({
    {DType::kFloat16, v1::ELEMENT_TYPE_FLOAT16},
    {DType::kBFloat16, v1::ELEMENT_TYPE_BFLOAT16},
    {DType::kFloat32, v1::ELEMENT_TYPE_FLOAT32},
    {DType::kFloat64, v1::ELEMENT_TYPE_FLOAT64},
});

static_assert(std::to_underlying(ImageEncoding::kRgb) == v1::ENCODING_RGB &&
              std::to_underlying(ImageEncoding::kPng) == v1::ENCODING_PNG &&
              std::to_underlying(ImageEncoding::kJpeg) == v1::ENCODING_JPEG);

v1::Encoding ToProto(ImageEncoding encoding) { return static_cast<v1::Encoding>(encoding); }

absl::StatusOr<ImageEncoding> FromProto(v1::Encoding encoding) {
  if (!v1::Encoding_IsValid(encoding)) {
    return MakeInvalidArgumentError("image encoding must be RGB (0), PNG (1) or JPEG (2); got ",
                                    std::to_underlying(encoding));
  }
  return static_cast<ImageEncoding>(encoding);
}

v1::Randomness ToProto(const Randomness& randomness) {
  v1::Randomness proto;
  if (randomness.seed) proto.set_seed(*randomness.seed);
  proto.set_key(randomness.key);
  proto.set_epoch(randomness.epoch);
  return proto;
}

// Writes the fields that TileHeader and EmbedHeader have in common.
template <typename Header>
void WriteStyleOptions(TileOptions options, Header& header) {
  header.set_alpha(options.alpha);
  header.set_content_size(options.content_size);
  for (Tile& style : options.styles) *header.add_styles() = slideaug::ToProto(std::move(style));
  if (options.reference)
    *header.mutable_reference() = slideaug::ToProto(*std::move(options.reference));
  *header.mutable_randomness() = ToProto(options.randomness);
}

// Moves the images out of `header`, a TileHeader or an EmbedHeader.
template <typename Header>
absl::StatusOr<TileOptions> ReadStyleOptions(Header& header) {
  TileOptions options{.randomness = slideaug::FromProto(header.randomness())};
  if (header.has_alpha()) options.alpha = header.alpha();
  if (header.has_content_size()) options.content_size = header.content_size();
  for (v1::Image& image : *header.mutable_styles()) {
    ABSL_ASSIGN_OR_RETURN(options.styles.emplace_back(), slideaug::FromProto(std::move(image)));
  }
  if (header.has_reference()) {
    ABSL_ASSIGN_OR_RETURN(options.reference,
                          slideaug::FromProto(std::move(*header.mutable_reference())));
  }
  return options;
}

absl::StatusOr<std::vector<View>> ParseViews(
    const google::protobuf::RepeatedPtrField<std::string>& names) {
  return FindViews(std::vector(names.begin(), names.end()));
}

v1::Contents ToContentsProto(const FileContents& file) {
  v1::Contents contents;
  contents.set_total(file.total_count);
  contents.set_identity(file.identity);
  contents.mutable_chosen()->Add(file.sampled_indices.begin(), file.sampled_indices.end());
  contents.mutable_coords()->Add(file.coords.begin(), file.coords.end());
  if (file.grid) {
    contents.set_tile_size(file.grid->side);
    contents.set_tile_span(file.grid->span);
    contents.set_mpp(file.grid->mpp);
  } else {
    contents.set_element_type(slideaug::ToProto(file.dtype));
    contents.set_width(file.width);
    contents.set_encoder(file.encoder);
    contents.set_hdf5_template(file.hdf5_template);
    contents.mutable_omitted_objects()->Add(file.omitted_objects.begin(),
                                            file.omitted_objects.end());
  }
  return contents;
}

}  // namespace

Randomness FromProto(const v1::Randomness& proto) {
  return {proto.has_seed() ? std::optional(proto.seed()) : std::nullopt, proto.key(),
          proto.epoch()};
}

v1::ElementType ToProto(DType dtype) {
  const auto* entry =
      std::ranges::find(kElementTypes, dtype, &std::pair<DType, v1::ElementType>::first);
  return entry == kElementTypes.end() ? v1::ELEMENT_TYPE_UNSPECIFIED : entry->second;
}

absl::StatusOr<DType> FromProto(v1::ElementType element_type) {
  const auto* entry =
      std::ranges::find(kElementTypes, element_type, &std::pair<DType, v1::ElementType>::second);
  if (entry == kElementTypes.end()) {
    return MakeInvalidArgumentError(
        "element_type must be float16, bfloat16, float32 or float64 (1 to 4); got ",
        std::to_underlying(element_type));
  }
  return entry->first;
}

v1::ModelInfo ToProto(const ModelInfo& model) {
  static constexpr std::array kKinds = {v1::MODEL_KIND_DENOISER, v1::MODEL_KIND_STYLE,
                                        v1::MODEL_KIND_ENCODER};
  v1::ModelInfo message;
  message.set_name(model.name);
  message.set_kind(kKinds.at(std::to_underlying(model.kind)));
  message.set_architecture(model.architecture);
  message.set_digest(model.digest);
  message.set_width(model.width);
  message.set_encoder(model.encoder);
  message.set_provenance(model.provenance);
  message.set_device(model.device);
  message.set_precision(model.precision);
  message.set_styles(model.style_count);
  message.set_styles_digest(model.styles_digest);
  for (const View& view : model.views) message.add_views(view.text());
  message.set_strength(model.default_strength);
  message.set_has_whitening(model.has_whitening);
  return message;
}

v1::Accepted ToProto(const SessionInfo& info) {
  v1::Accepted accepted;
  *accepted.mutable_model() = ToProto(*info.model);
  accepted.set_seed(info.seed);
  if (info.file != nullptr) *accepted.mutable_contents() = ToContentsProto(*info.file);
  if (info.bag_view) accepted.set_view(info.bag_view->text());
  for (const View& view : info.tile_views) {
    v1::ViewInfo& message = *accepted.add_tile_views();
    message.set_text(view.text());
    for (const ViewParameter& parameter : view.parameters())
      message.add_parameter_names(parameter.name);
  }
  if (info.style_model != nullptr) *accepted.mutable_style_model() = ToProto(*info.style_model);
  return accepted;
}

v1::TileError ToTileError(const absl::Status& status) {
  v1::TileError error;
  error.set_code(status.raw_code());
  error.set_message(status.message());
  if (const std::optional<absl::Duration> retry_delay = GetRetryDelay(status))
    error.set_retry_delay_ms(absl::ToInt64Milliseconds(*retry_delay));
  return error;
}

absl::Status FromTileError(const v1::TileError& error) {
  absl::Status status(
      error.code() == 0 ? absl::StatusCode::kUnknown : static_cast<absl::StatusCode>(error.code()),
      error.message());
  if (!error.has_retry_delay_ms()) return status;
  return MarkRetryable(std::move(status), absl::Milliseconds(error.retry_delay_ms()));
}

v1::Image ToProto(Tile tile) {
  v1::Image image;
  image.set_encoding(ToProto(tile.encoding));
  image.set_width(tile.size.width);
  image.set_height(tile.size.height);
  image.set_data(std::move(tile.bytes));
  return image;
}

absl::StatusOr<Tile> FromProto(v1::Image image) {
  ABSL_ASSIGN_OR_RETURN(const ImageEncoding encoding, FromProto(image.encoding()));
  return Tile{encoding, {image.width(), image.height()}, std::move(*image.mutable_data())};
}

v1::BagHeader ToProto(const BagRequest& request) {
  v1::BagHeader header;
  header.set_model(request.options.model);
  header.set_encoder(request.options.encoder);
  header.set_element_type(ToProto(request.dtype));
  header.set_width(request.width);
  header.set_rows(request.rows);
  header.set_first_row(request.first_row);
  if (request.options.strength) header.set_strength(*request.options.strength);
  header.set_steps(request.options.steps);
  for (const std::string& view : ViewNames(request.options.views)) header.add_views(view);
  header.set_view_per_row(request.options.view_per_row);
  header.set_skip_distribution_check(request.options.skip_distribution_check);
  *header.mutable_randomness() = ToProto(request.options.randomness);
  return header;
}

absl::StatusOr<BagRequest> FromProto(const v1::BagHeader& header) {
  ABSL_ASSIGN_OR_RETURN(const DType dtype, FromProto(header.element_type()));
  BagOptions options{.model = header.model(),
                     .encoder = header.encoder(),
                     .randomness = FromProto(header.randomness()),
                     .view_per_row = header.view_per_row(),
                     .skip_distribution_check = header.skip_distribution_check()};
  ABSL_ASSIGN_OR_RETURN(options.views, ParseViews(header.views()));
  if (const v1::WholeBag& whole = header.whole();
      header.has_whole() && options.randomness.key.empty()) {
    if (whole.first_row().size() % Info(dtype).size != 0) {
      return MakeInvalidArgumentError(
          "whole.first_row size must be a multiple of the element size (", Info(dtype).size,
          " bytes); got ", whole.first_row().size());
    }
    options.randomness.key = DeriveV1BagKey(whole.rows(), dtype, whole.first_row());
  }
  if (header.has_strength()) options.strength = header.strength();
  if (header.has_steps()) options.steps = header.steps();
  return BagRequest{std::move(options), dtype, header.width(), header.rows(), header.first_row()};
}

v1::TileHeader ToProto(TileOptions options) {
  v1::TileHeader header;
  header.set_model(options.model);
  header.set_view(options.view.text());
  header.set_output_size(options.output_size);
  header.set_output_encoding(ToProto(options.output_encoding));
  WriteStyleOptions(std::move(options), header);
  return header;
}

absl::StatusOr<TileOptions> FromProto(v1::TileHeader header) {
  ABSL_ASSIGN_OR_RETURN(TileOptions options, ReadStyleOptions(header));
  options.model = header.model();
  options.output_size = header.output_size();
  ABSL_ASSIGN_OR_RETURN(options.output_encoding, FromProto(header.output_encoding()));
  if (!header.view().empty()) {
    ABSL_ASSIGN_OR_RETURN(options.view, FindView(header.view()));
  }
  return options;
}

v1::EmbedHeader ToProto(EmbedOptions options) {
  v1::EmbedHeader header;
  header.set_encoder(options.encoder);
  for (const std::string& view : ViewNames(options.views)) header.add_views(view);
  header.set_style_model(options.tiles.model);
  WriteStyleOptions(std::move(options.tiles), header);
  return header;
}

absl::StatusOr<EmbedOptions> FromProto(v1::EmbedHeader header) {
  EmbedOptions options{.encoder = header.encoder()};
  if (!header.views().empty()) {
    ABSL_ASSIGN_OR_RETURN(options.views, ParseViews(header.views()));
  }
  ABSL_ASSIGN_OR_RETURN(options.tiles, ReadStyleOptions(header));
  options.tiles.model = header.style_model();
  return options;
}

v1::ServerFile ToProto(const ServerFile& file) {
  v1::ServerFile proto;
  proto.set_path(file.path);
  proto.set_sample(file.sample);
  proto.set_skip(file.skip);
  proto.set_include_template(file.include_template);
  v1::Tiling& tiling = *proto.mutable_tiling();
  tiling.set_mpp(file.tiling.mpp);
  tiling.set_size(file.tiling.size);
  tiling.set_min_tissue(file.tiling.min_tissue);
  if (file.tiling.slide_mpp) tiling.set_slide_mpp(*file.tiling.slide_mpp);
  if (const std::optional<Area>& area = file.tiling.region) {
    v1::Region& region = *tiling.mutable_region();
    region.set_x(area->x);
    region.set_y(area->y);
    region.set_width(area->width);
    region.set_height(area->height);
  }
  return proto;
}

ServerFile FromProto(const v1::ServerFile& proto) {
  ServerFile file{.path = proto.path(),
                  .sample = proto.sample(),
                  .skip = proto.skip(),
                  .include_template = proto.include_template()};
  const v1::Tiling& tiling = proto.tiling();
  if (tiling.has_mpp()) file.tiling.mpp = tiling.mpp();
  if (tiling.has_size()) file.tiling.size = tiling.size();
  if (tiling.has_min_tissue()) file.tiling.min_tissue = tiling.min_tissue();
  if (tiling.has_slide_mpp()) file.tiling.slide_mpp = tiling.slide_mpp();
  if (const v1::Region& region = tiling.region(); tiling.has_region())
    file.tiling.region = {region.x(), region.y(), region.width(), region.height()};
  return file;
}

}  // namespace slideaug
