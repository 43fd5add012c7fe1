#include "core/io/slides/tiling.h"

#include <algorithm>
#include <cmath>

#include "core/io/slides/tissue_map.h"

namespace slideaug {
namespace {

// A scale within this relative tolerance of a power of two is rounded to it. A slide at 0.499 or
// 0.252 mpp is nominally 0.5 or 0.25, and resampling it would only add blur.
constexpr double kResolutionTolerance = 0.025;
constexpr double kMaxUpscaleFactor = 1.25;

bool IsInRange(double value, double low, double high) { return value >= low && value <= high; }

absl::Status ValidateTiling(const Tiling& tiling) {
  for (const auto& [name, mpp] :
       {std::pair{"mpp", tiling.mpp}, {"slide_mpp", tiling.slide_mpp.value_or(1)}}) {
    if (!IsInRange(mpp, 0.01, 1000))
      return MakeInvalidArgumentError(name, " must be in [0.01, 1000] micrometres per pixel; got ",
                                      mpp);
  }
  if (!IsInRange(tiling.size, 16, kMaxTileSide))
    return MakeInvalidArgumentError("tile size must be in [16, ", kMaxTileSide, "]; got ",
                                    tiling.size);
  if (!IsInRange(tiling.min_tissue, 0, 1))
    return MakeInvalidArgumentError("min_tissue must be in [0, 1]; got ", tiling.min_tissue);
  return absl::OkStatus();
}

absl::StatusOr<Area> ResolveTilingArea(const Slide& slide, const std::optional<Area>& region) {
  const Area bounds = slide.bounds();
  if (!region) return bounds;
  const int64_t right = bounds.x + bounds.width;
  const int64_t bottom = bounds.y + bounds.height;
  if (region->x < 0 || region->y < 0 || region->width <= 0 || region->height <= 0 ||
      region->width > right - region->x || region->height > bottom - region->y) {
    return MakeInvalidArgumentError("region must lie within the slide's ", right, " x ", bottom,
                                    " pixels; got x=", region->x, ", y=", region->y,
                                    ", width=", region->width, ", height=", region->height);
  }
  return *region;
}

absl::StatusOr<double> ResolveSlideMpp(const Slide& slide, const Tiling& tiling) {
  if (tiling.slide_mpp) return *tiling.slide_mpp;
  ABSL_RETURN_IF_ERROR(slide.ValidateResolution());
  return *slide.mpp();
}

absl::StatusOr<TileGrid> ComputeGridSpacing(double slide_mpp, const Tiling& tiling) {
  double scale = tiling.mpp / slide_mpp;
  if (scale * kMaxUpscaleFactor < 1) {
    return MakeInvalidArgumentError(
        "has ", slide_mpp, " micrometres per pixel, too coarse for tiles at ", tiling.mpp,
        "; if that resolution is wrong, process this slide alone with the correct --slide-mpp "
        "(about 0.25 at 40x, and 0.5 at 20x); if it is right, pass --mpp ",
        slide_mpp);
  }
  if (const double power_of_two = std::exp2(std::round(std::log2(scale)));
      std::abs(scale / power_of_two - 1) < kResolutionTolerance)
    scale = power_of_two;
  const int64_t span = std::llround(scale * tiling.size);
  return TileGrid{tiling.size, span, slide_mpp * static_cast<double>(span) / tiling.size};
}

// Distinguishes a slide without tissue from one on which tissue detection does not work.
absl::Status MakeTissueDetectionError(const Slide& slide, std::string_view cause) {
  return absl::FailedPreconditionError(
      absl::StrCat(slide.path().string(), ": ", cause,
                   ", but tissue detection requires a colour brightfield image; select the tiles "
                   "with --coords, or take all of them with --min-tissue 0"));
}

}  // namespace

absl::StatusOr<TileGrid> SelectTiles(const Slide& slide, const Tiling& tiling,
                                     const TilingContext& context) {
  const std::string slide_path = slide.path().string();
  ABSL_RETURN_IF_ERROR(AnnotateStatus(slide_path, ValidateTiling(tiling)));
  ABSL_ASSIGN_OR_RETURN(const Area area,
                        AnnotateStatus(slide_path, ResolveTilingArea(slide, tiling.region)));
  ABSL_ASSIGN_OR_RETURN(const double slide_mpp,
                        AnnotateStatus(slide_path, ResolveSlideMpp(slide, tiling)));
  ABSL_ASSIGN_OR_RETURN(TileGrid grid,
                        AnnotateStatus(slide_path, ComputeGridSpacing(slide_mpp, tiling)));
  if (tiling.min_tissue > 0 && slide.is_greyscale())
    return MakeTissueDetectionError(slide, "has one greyscale or fluorescence channel");

  std::optional<TissueMap> tissue_map;
  if (tiling.min_tissue > 0 || context.thumbnail != nullptr) {
    ABSL_ASSIGN_OR_RETURN(tissue_map, TissueMap::Create(slide, area, slide_mpp,
                                                        context.thread_count, context.stop_token));
  }
  for (int64_t y = area.y; y + grid.span <= area.y + area.height; y += grid.span) {
    for (int64_t x = area.x; x + grid.span <= area.x + area.width; x += grid.span) {
      if (!tissue_map || tissue_map->ComputeTissueFraction({x, y}, grid.span) >= tiling.min_tissue)
        grid.corners.push_back({x, y});
    }
    if (std::ssize(grid.corners) > kMaxTiles)
      return MakeInvalidArgumentError(slide_path, ": has more than ", kMaxTiles,
                                      " tiles; increase --mpp or --size");
  }
  if (tiling.min_tissue > 0 && grid.corners.empty() && tissue_map->is_dark_field())
    return MakeTissueDetectionError(slide, "is almost black, like a fluorescence image");
  if (tissue_map && context.thumbnail != nullptr)
    *context.thumbnail = tissue_map->DrawOverlay(grid);
  return grid;
}

absl::StatusOr<TileGrid> ResolveSavedGrid(const Slide& slide, TileGrid grid, const Tiling& tiling,
                                          const TilingContext& context) {
  const std::string slide_path = slide.path().string();
  const Area bounds = slide.bounds();
  if (!IsInRange(grid.side, 1, kMaxTileSide))
    return MakeInvalidArgumentError(slide_path, ": tile size must be in [1, ", kMaxTileSide,
                                    "]; got ", grid.side);
  for (const auto [x, y] : grid.corners) {
    if (x <= -grid.span || y <= -grid.span || x >= bounds.x + bounds.width ||
        y >= bounds.y + bounds.height) {
      return MakeInvalidArgumentError(
          slide_path, ": the tile at (", x, ", ", y,
          ") is outside the slide; these may be another slide's coordinates");
    }
  }
  const absl::StatusOr<double> mpp = ResolveSlideMpp(slide, tiling);
  grid.mpp = mpp.value_or(0) * static_cast<double>(grid.span) / grid.side;
  if (context.thumbnail != nullptr) {
    // The resolution only affects the smoothing of the tissue outline, so a default suffices.
    ABSL_ASSIGN_OR_RETURN(const TissueMap tissue_map,
                          TissueMap::Create(slide, bounds, mpp.value_or(Tiling().mpp),
                                            context.thread_count, context.stop_token));
    *context.thumbnail = tissue_map.DrawOverlay(grid);
  }
  return grid;
}

}  // namespace slideaug
