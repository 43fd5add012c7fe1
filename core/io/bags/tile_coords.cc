#include "core/io/bags/tile_coords.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_join.h"
#include "core/io/bags/hdf5_arrays.h"

namespace slideaug {
namespace {

constexpr double kMaxMagnitude = 1e9;  // Of coordinates and tile sizes.
// STAMP's name for TileGrid::side. On `coords`, it is present if `patch_size` has another value.
constexpr const char* kTileSideAttribute = "tile_size_px";
constexpr int kDefaultStampTileSide = 224;

double GetSlideMpp(const TileGrid& grid) {
  return grid.mpp * grid.side / static_cast<double>(grid.span);
}

// Returns the usual objective magnification that is closest to `mpp`, with 20x at 0.5.
double EstimateMagnification(double mpp) {
  return std::ranges::min(std::array{1.25, 2.5, 5.0, 10.0, 20.0, 40.0, 60.0, 80.0}, {},
                          [mpp](double value) { return std::abs(std::log(value * mpp / 10)); });
}

absl::Status WritePixelCoords(const TileGrid& grid, SlideLevel level, ExtractionFormat format,
                              HighFive::Group& root) {
  const Array corners{
      DType::kInt64,
      {std::ssize(grid.corners), 2},
      {reinterpret_cast<const char*>(grid.corners.data()), grid.corners.size() * sizeof(Point)}};
  ABSL_ASSIGN_OR_RETURN(HighFive::DataSet coords,
                        CreateDataset(root, "coords", StoredArray::FromArray(corners)));
  if (grid.side == 0) return absl::OkStatus();
  // CLAM reads `patch_size` pixels of `patch_level`. Trident scales `patch_size` by the ratio of
  // the magnifications.
  const auto span = static_cast<double>(grid.span);
  const auto level_side = static_cast<int>(std::lround(span / level.downsample));
  const int patch_size = format == ExtractionFormat::kClam ? level_side : grid.side;
  coords.createAttribute("patch_size", patch_size);
  coords.createAttribute("patch_size_level0", grid.span);
  if (patch_size == level_side) coords.createAttribute("patch_level", level.index);
  if (patch_size != grid.side) coords.createAttribute(kTileSideAttribute, grid.side);
  if (grid.mpp <= 0) return absl::OkStatus();
  const double magnification = EstimateMagnification(GetSlideMpp(grid));
  coords.createAttribute("mpp", grid.mpp);
  coords.createAttribute("level0_magnification", magnification);
  coords.createAttribute("target_magnification", magnification * patch_size / span);
  return absl::OkStatus();
}

absl::Status WriteMicrometreCoords(const TileGrid& grid, HighFive::Group& root) {
  const double mpp = GetSlideMpp(grid);
  std::vector<float> values;
  for (const auto [x, y] : grid.corners) {
    for (const int64_t pixels : {x, y})
      values.push_back(static_cast<float>(static_cast<double>(pixels) * mpp));
  }
  root.createAttribute("unit", std::string("um"));
  root.createAttribute("tile_size_um", grid.mpp * grid.side);
  root.createAttribute(kTileSideAttribute, grid.side);
  return CreateDataset(root, "coords",
                       StoredArray::FromArray(FloatArray({std::ssize(grid.corners), 2}, values)))
      .status();
}

// Returns nullopt if the attribute is missing or out of range.
template <typename Object>
std::optional<double> ReadSizeAttribute(const Object& object, const std::string& name) {
  if (!object.hasAttribute(name)) return std::nullopt;
  const auto value = object.getAttribute(name).template read<double>();
  return value >= 0 && value < kMaxMagnitude ? std::optional(value) : std::nullopt;
}

// Returns a grid without corners.
absl::StatusOr<TileGrid> ReadPixelTileSize(const HighFive::DataSet& coords,
                                           std::span<const double> downsamples) {
  const double patch_size = ReadSizeAttribute(coords, "patch_size").value_or(0);
  double span = ReadSizeAttribute(coords, "patch_size_level0").value_or(0);
  if (const auto level = ReadSizeAttribute(coords, "patch_level"); level && span == 0) {
    if (*level >= static_cast<double>(downsamples.size())) {
      return MakeInvalidArgumentError("the coordinates are for level ", *level,
                                      ", but the slide's last level is ", downsamples.size() - 1);
    }
    span = patch_size * downsamples[static_cast<size_t>(*level)] *
           ReadSizeAttribute(coords, "custom_downsample").value_or(1);
  }
  if (span < 1 || span >= kMaxMagnitude) return TileGrid();
  const double side = ReadSizeAttribute(coords, kTileSideAttribute).value_or(patch_size);
  return TileGrid{.side = static_cast<int>(std::lround(side)), .span = std::llround(span)};
}

// Returns a grid without corners.
absl::StatusOr<TileGrid> ReadMicrometreTileSize(const HighFive::Group& root, double slide_mpp) {
  // STAMP rounds up. The tolerance keeps a whole number of pixels whole.
  constexpr double kTolerancePixels = 1e-6;
  const double size_um = ReadSizeAttribute(root, "tile_size_um")
                             .value_or(ReadSizeAttribute(root, "tile_size").value_or(0));
  const double span = std::ceil(size_um / slide_mpp - kTolerancePixels);
  if (std::isnan(span) || span < 1 || span >= kMaxMagnitude) {
    return MakeInvalidArgumentError("tile_size_um must be a positive tile size; got ", size_um,
                                    " for a slide with ", slide_mpp, " micrometres per pixel");
  }
  const double side = ReadSizeAttribute(root, kTileSideAttribute).value_or(kDefaultStampTileSide);
  return TileGrid{.side = static_cast<int>(std::lround(side)), .span = std::llround(span)};
}

// `pixel_size` is the size of a level-0 pixel in the unit of the dataset.
absl::StatusOr<std::vector<Point>> ReadCorners(const HighFive::Group& root, double pixel_size) {
  const HighFive::DataSet dataset = root.getDataSet("coords");
  const std::vector<size_t> shape = dataset.getDimensions();
  std::vector<Point> corners;
  if (dataset.getElementCount() == 0) return corners;
  if (shape.size() != 2 || shape[1] != 2 || shape[0] > kMaxTiles) {
    return MakeInvalidArgumentError("coords must have shape (N, 2) with N at most ", kMaxTiles,
                                    "; got (", absl::StrJoin(shape, ", "), ")");
  }
  ABSL_ASSIGN_OR_RETURN(const StoredArray array, OpenDatasetAsArray(root, "coords"));
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, array.bytes.ReadAll());
  const std::vector<double> values = ToDoubles(array.dtype, bytes);
  if (!std::ranges::all_of(values, [](double value) { return std::abs(value) < kMaxMagnitude; }))
    return MakeInvalidArgumentError("coords must be finite and less than ", kMaxMagnitude);
  for (size_t index = 0; index < values.size(); index += 2) {
    corners.push_back(
        {std::llround(values[index] / pixel_size), std::llround(values[index + 1] / pixel_size)});
  }
  return corners;
}

// STAMP cuts tiles at multiples of their span, in blocks of up to 1,024 pixels. Within a block, the
// positions that it records fall short by up to one pixel for each tile.
void AlignStampCorners(TileGrid& grid) {
  constexpr int64_t kMaxBlockPixels = 1024;
  for (Point& corner : grid.corners) {
    for (int64_t* position : {&corner.x, &corner.y}) {
      const int64_t shortfall = (grid.span - *position % grid.span) % grid.span;
      if (shortfall < kMaxBlockPixels / grid.span) *position += shortfall;
    }
  }
}

}  // namespace

absl::Status WriteCoords(const TileGrid& grid, SlideLevel level, ExtractionFormat format,
                         HighFive::Group& root) {
  return format == ExtractionFormat::kStamp ? WriteMicrometreCoords(grid, root)
                                            : WritePixelCoords(grid, level, format, root);
}

absl::StatusOr<TileGrid> ReadSavedCoords(const Path& path, const SlideScale& scale) {
  return ReadRootGroup(path, [&](const HighFive::Group& root) -> absl::StatusOr<TileGrid> {
    if (!root.exist("coords")) return MakeInvalidArgumentError("contains no coords dataset");
    const bool is_in_micrometres =
        root.hasAttribute("tile_size_um") || ReadStringAttribute(root, "unit") == "um";
    if (is_in_micrometres && !scale.mpp) {
      return MakeInvalidArgumentError(
          "the coordinates are in micrometres, but the slide records no resolution; specify it "
          "with --slide-mpp");
    }
    ABSL_ASSIGN_OR_RETURN(TileGrid grid,
                          is_in_micrometres
                              ? ReadMicrometreTileSize(root, *scale.mpp)
                              : ReadPixelTileSize(root.getDataSet("coords"), scale.downsamples));
    ABSL_ASSIGN_OR_RETURN(grid.corners, ReadCorners(root, is_in_micrometres ? *scale.mpp : 1));
    if (is_in_micrometres && root.hasAttribute("stamp_version")) AlignStampCorners(grid);
    return grid;
  });
}

}  // namespace slideaug
