#include "cli/tile_set.h"

#include <algorithm>
#include <cmath>
#include <iostream>

#include "cli/tile_file_names.h"
#include "cli/tile_size_inference.h"
#include "core/base/digest.h"
#include "core/io/images/codec.h"
#include "core/io/images/tiff/header.h"
#include "core/io/images/tile_codec.h"
#include "core/io/slides/tiling.h"
#include "core/runtime/device.h"

namespace slideaug {
namespace {

absl::StatusOr<TileGrid> ReadSavedGrid(const Slide& slide, const TileInput& input,
                                       const Path& coords_path, const Tiling& tiling) {
  const Path coords_file = ResolveCoordsFile(input, coords_path);
  if (input.is_from_directory_search && coords_file == coords_path) {
    return MakeInvalidArgumentError(
        input.path.string(),
        ": --coords must be a directory if the input is a directory of slides; got '",
        coords_path.string(), "'");
  }
  const SlideScale scale{slide.downsamples(), tiling.slide_mpp ? tiling.slide_mpp : slide.mpp()};
  ABSL_ASSIGN_OR_RETURN(TileGrid grid, ReadSavedCoords(coords_file, scale));
  if (grid.side > 0) return grid;
  if (input.infers_tile_size) return InferTileGrid(std::move(grid.corners), slide.downsamples());
  return MakeInvalidArgumentError(
      coords_file.string(),
      ": coords has no tile size attributes (patch_size, with patch_level or "
      "patch_size_level0); use the file from CLAM's or Trident's patches directory");
}

// Other programs read slides with OpenSlide, which may lack the reduced levels of a TIFF that
// TiffReader reads.
SlideLevel SelectOpenSlideLevel(const Slide& slide, const TileGrid& grid) {
  const bool has_vendor_driver = slide.vendor() != "generic-tiff" && slide.vendor() != "ome-tiff";
  if (!has_vendor_driver &&
      ReadTiffHeader(slide.path()).value_or(TiffHeader()).requires_tiff_reader)
    return {};
  const int index = slide.SelectLevel(static_cast<double>(grid.span) / grid.side);
  return {index, slide.downsamples()[index]};
}

}  // namespace

TileSet TileSet::FromImages(std::vector<Path> image_paths) {
  TileGrid grid;
  for (const Path& path : image_paths) {
    if (const std::optional<Point> corner = ParseTileCorner(path)) grid.corners.push_back(*corner);
  }
  TileSet tiles{.tile_count = std::ssize(image_paths)};
  if (grid.corners.size() == image_paths.size()) tiles.grid = std::move(grid);
  tiles.read_tile = [paths = std::move(image_paths)](int64_t tile_index) -> absl::StatusOr<Tile> {
    ABSL_ASSIGN_OR_RETURN(RgbImage image, ReadImage(paths[tile_index]));
    Tile tile = Tile::Raw(std::move(image));
    ABSL_RETURN_IF_ERROR(AnnotateStatus(paths[tile_index].string(), ReadTileSize(tile).status()));
    return tile;
  };
  return tiles;
}

absl::StatusOr<TileSet> TileSet::Open(const TileInput& input, const SlideArgs& args,
                                      RgbImage* thumbnail, std::stop_token stop_token) {
  if (!input.is_slide()) return FromImages(input.image_paths);
  ABSL_ASSIGN_OR_RETURN(const Slide slide, Slide::Open(input.path));
  Tiling tiling = args.tiling;
  // A directory may contain slides from several scanners, so there --slide-mpp applies only to
  // slides that record no resolution.
  if (input.is_from_directory_search && slide.mpp()) tiling.slide_mpp.reset();
  const TilingContext context{.thread_count = ResolveThreadCount(args.thread_count),
                              .stop_token = std::move(stop_token),
                              .thumbnail = thumbnail};
  TileGrid grid;
  if (ResolveCoordsFile(input, args.coords_path).empty()) {
    ABSL_ASSIGN_OR_RETURN(grid, SelectTiles(slide, tiling, context));
  } else {
    ABSL_ASSIGN_OR_RETURN(TileGrid saved_grid,
                          ReadSavedGrid(slide, input, args.coords_path, tiling));
    ABSL_ASSIGN_OR_RETURN(grid, ResolveSavedGrid(slide, std::move(saved_grid), tiling, context));
  }
  TileSet tiles{.tile_count = std::ssize(grid.corners),
                .grid = grid,
                .level = SelectOpenSlideLevel(slide, grid)};
  tiles.read_tile = [slide, grid](int64_t tile_index) -> absl::StatusOr<Tile> {
    ABSL_ASSIGN_OR_RETURN(RgbImage image,
                          slide.ReadRegion(grid.corners[tile_index], grid.span, grid.side));
    return Tile::Raw(std::move(image));
  };
  return tiles;
}

TileGrid ToTileGrid(const v1::Contents& contents) {
  TileGrid grid{contents.tile_size(), contents.tile_span(), contents.mpp()};
  for (int i = 0; i + 1 < contents.coords_size(); i += 2) {
    grid.corners.push_back(
        {std::llround(contents.coords(i)), std::llround(contents.coords(i + 1))});
  }
  return grid;
}

std::string ComputeTilesDigest(std::string_view slide_digest, const TileGrid& grid) {
  DigestBuilder builder;
  builder.AddFields(slide_digest, grid.side, grid.span);
  for (const Point corner : grid.corners) builder.AddFields(corner.x, corner.y);
  return builder.GetDigest();
}

void WarnIfNoTiles(const Path& slide_path, int64_t tile_count) {
  if (tile_count > 0) return;
  std::cerr << slide_path.string()
            << ": no complete tile contains enough tissue; --min-tissue 0 keeps every tile\n";
}

}  // namespace slideaug
