#include "cli/tile_backend.h"

#include "cli/bundled_files.h"
#include "cli/input_listing.h"
#include "core/io/images/codec.h"
#include "core/io/images/tile_codec.h"
#include "core/models/style/bank.h"

namespace slideaug {
namespace {

// Decodes the image on the client, so that an invalid style is skipped instead of failing the call.
// A PNG or JPEG file is sent unchanged, because it is smaller than its pixels.
absl::StatusOr<Tile> ReadRequestImage(const Path& path) {
  Tile tile{.encoding = GetExtension(path) == ".png" ? ImageEncoding::kPng : ImageEncoding::kJpeg};
  ABSL_ASSIGN_OR_RETURN(tile.bytes, ReadFile(path));
  ABSL_ASSIGN_OR_RETURN(RgbImage image, DecodeImage(tile.bytes));
  if (!ReadTileSize(tile).ok()) tile = Tile::Raw(std::move(image));
  ABSL_RETURN_IF_ERROR(ReadTileSize(tile).status());
  return tile;
}

absl::Status ReadRequestStyles(const Path& style_path, TileOptions& options,
                               ErrorCollector& errors) {
  if (GetExtension(style_path) == kStyleBankExtension) {
    return MakeInvalidArgumentError(
        "with --server, --style must be an image or a directory of images; got the style bank '",
        style_path.string(), "'; load it with `slideaug serve --styles` instead");
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> image_paths,
                        ListFiles(style_path, kImageExtensions));
  for (const Path& path : image_paths) {
    absl::StatusOr<Tile> style = AnnotateStatus(path.string(), ReadRequestImage(path));
    errors.AddStatus(style.status());
    if (style.ok()) options.styles.push_back(*std::move(style));
  }
  if (options.styles.empty())
    return AnnotateStatus("--style contains no usable style image", errors.GetCombinedStatus());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Backend> CreateTileBackend(BackendArgs backend_args, StyleArgs& style_args,
                                          bool uses_style_view, ErrorCollector& errors) {
  const Path& style_path = style_args.style_path;
  if (!style_path.empty()) {
    ABSL_RETURN_IF_ERROR(ReportSkippedFiles(ListDirectory(style_path, kImageExtensions)).status());
  }
  if (const Path& path = style_args.reference_path; !path.empty()) {
    ABSL_ASSIGN_OR_RETURN(style_args.options.reference,
                          AnnotateStatus(path.string(), ReadRequestImage(path)));
  }
  const bool is_remote = !backend_args.server_address.empty();
  if (uses_style_view && !is_remote) {
    if (backend_args.model.empty()) backend_args.model = GetBundledStyleModelPath();
    backend_args.engine.styles_path = style_path;
    backend_args.engine.default_styles_path = GetBundledStyleBankPath();
  }
  // Warm-up prepares every batch size on every executor, and one command uses few of them.
  backend_args.engine.warm_up = false;
  ABSL_ASSIGN_OR_RETURN(Backend backend, Backend::Create(backend_args));
  style_args.options.model = backend.model_name;
  for (const absl::Status& error : backend.GetSkippedStyleErrors()) errors.AddStatus(error);
  if (is_remote && !style_path.empty()) {
    ABSL_RETURN_IF_ERROR(ReadRequestStyles(style_path, style_args.options, errors));
  }
  return backend;
}

}  // namespace slideaug
