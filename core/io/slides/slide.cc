#include "core/io/slides/slide.h"

#include <algorithm>
#include <cmath>

#include "core/io/images/codec.h"
#include "core/io/images/mat.h"
#include "core/io/images/tiff/header.h"
#include "core/io/images/tiff/reader.h"
#include "core/io/images/tile_codec.h"
#include "core/io/images/transforms.h"
#include "core/io/slides/formats.h"
#include "core/io/slides/openslide_backend.h"

namespace slideaug {
namespace {

// A 100x objective gives about 0.1 mpp. Values outside this range are placeholders, such as 72 dpi
// or one pixel per millimetre, or are in the wrong unit.
constexpr double kMinPlausibleMpp = 0.04;
constexpr double kMaxPlausibleMpp = 40;
constexpr double kMaxAspectRatioError = 0.025;

absl::StatusOr<SlideBackend> OpenTiledTiff(const Path& file) {
  ABSL_ASSIGN_OR_RETURN(const TiffReader reader, TiffReader::Open(file));
  const std::vector<ImageSize> sizes = reader.ListLevelSizes();
  const auto [width, height] = sizes[0];
  SlideBackend backend{.bounds = {0, 0, width, height}};
  // OpenSlide's definition, so that coordinates from CLAM have the same meaning.
  for (const ImageSize size : std::span(sizes).subspan(1))
    backend.downsamples.push_back((1.0 * width / size.width + 1.0 * height / size.height) / 2);
  backend.read_square = [reader, sizes](Point corner, int level, int side) {
    const auto to_level_pixels = [&](int64_t offset, int ImageSize::* extent) {
      return std::llround(static_cast<double>(offset) * (sizes[level].*extent) / sizes[0].*extent);
    };
    return reader.ReadRegion(level, {to_level_pixels(corner.x, &ImageSize::width),
                                     to_level_pixels(corner.y, &ImageSize::height), side, side});
  };
  return backend;
}

// Unlike those of the other backends, errors include the path.
absl::StatusOr<SlideBackend> OpenPlainImage(const Path& file, ImageSize tiff_size) {
  if (tiff_size.pixels() > kMaxImagePixels) {
    return MakeInvalidArgumentError(
        file.string(), ": an untiled TIFF must have at most ", kMaxImagePixels / 1'000'000,
        " megapixels; got ", tiff_size.width, " x ", tiff_size.height,
        "; convert it to a tiled TIFF with `vips tiffsave --tile --pyramid`");
  }
  ABSL_ASSIGN_OR_RETURN(RgbImage pixels, ReadImage(file));
  const auto image = std::make_shared<const RgbImage>(std::move(pixels));
  return SlideBackend{.vendor = "plain image",
                      .bounds = {0, 0, image->size.width, image->size.height},
                      .read_square = [image](Point corner, int /*level*/, int side) {
                        RgbImage square = CreateWhiteImage({side, side});
                        CopyOverlap(
                            AsMat(*image),
                            {cv::saturate_cast<int>(-corner.x), cv::saturate_cast<int>(-corner.y)},
                            AsMat(square));
                        return square;
                      }};
}

}  // namespace

absl::StatusOr<Slide> Slide::Open(const Path& path) {
  Slide slide;
  slide.path_ = path;
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> files, ListSlideDataFiles(path));
  for (const Path& file : files) {
    ABSL_ASSIGN_OR_RETURN(const FileVersion version,
                          AnnotateStatus(file.string(), FileVersion::FromPath(file)));
    slide.file_versions_.emplace_back(file, version);
  }
  const Path& file = files[0];
  const std::string vendor = DetectOpenSlideVendor(file);
  const bool has_vendor_driver = !vendor.empty() && vendor != "generic-tiff";
  const TiffHeader tiff = ReadTiffHeader(file).value_or(TiffHeader());
  SlideBackend& backend = slide.backend_;
  if (!has_vendor_driver && tiff.requires_tiff_reader && tiff.is_tiled) {
    ABSL_ASSIGN_OR_RETURN(backend, AnnotateStatus(path.string(), OpenTiledTiff(file)));
    backend.vendor = "generic-tiff";
  } else if (vendor.empty() && (tiff.size.pixels() > 0 || ValidateImageExtension(file).ok())) {
    ABSL_ASSIGN_OR_RETURN(backend, OpenPlainImage(file, tiff.size));
  } else {
    ABSL_ASSIGN_OR_RETURN(backend, AnnotateStatus(path.string(), OpenWithOpenSlide(files)));
  }
  // OpenSlide does not validate the resolution tags of a generic TIFF, and ignores them in other
  // formats.
  if (!has_vendor_driver || !backend.resolution) backend.resolution = tiff.resolution;
  if (!has_vendor_driver) {
    slide.is_greyscale_ = tiff.is_greyscale;
    if (tiff.is_ome) backend.vendor = "ome-tiff";
  }
  return slide;
}

std::optional<double> Slide::mpp() const {
  const double x_mpp = backend_.resolution.value_or(Resolution()).x_mpp;
  if (x_mpp >= kMinPlausibleMpp && x_mpp <= kMaxPlausibleMpp) return x_mpp;
  return std::nullopt;
}

absl::Status Slide::ValidateResolution() const {
  constexpr std::string_view kRemedy =
      "specify it with --slide-mpp (about 0.25 at 40x, and 0.5 at 20x)";
  if (!backend_.resolution)
    return absl::FailedPreconditionError(absl::StrCat("has no resolution metadata; ", kRemedy));
  const auto [x_mpp, y_mpp] = *backend_.resolution;
  if (!mpp()) {
    return absl::FailedPreconditionError(absl::StrCat("records an implausible resolution of ",
                                                      x_mpp, " micrometres per pixel; ", kRemedy));
  }
  if (std::abs(y_mpp / x_mpp - 1) > kMaxAspectRatioError) {
    return absl::FailedPreconditionError(absl::StrCat(
        "records non-square pixels of ", x_mpp, " micrometres in x and ", y_mpp,
        " in y, which would distort the tiles; resample it with `vips resize IN "
        "OUT.tif[tile,pyramid] 1 --vscale ",
        y_mpp / x_mpp, "` and process the result alone with --slide-mpp ", x_mpp,
        ", or process this slide alone with --slide-mpp if its pixels are in fact square"));
  }
  return absl::OkStatus();
}

// Allows 1% of tolerance, because a nominal downsample of 4 is often stored as 4.0001.
int Slide::SelectLevel(double downsample) const {
  return static_cast<int>(std::ranges::count_if(
      std::span(downsamples()).subspan(1),
      [&](double level_downsample) { return level_downsample <= 1.01 * downsample; }));
}

absl::StatusOr<RgbImage> Slide::ReadRegion(Point corner, int64_t span, int output_side) const {
  const int level = SelectLevel(static_cast<double>(span) / output_side);
  const double level_span =
      std::max(1.0, std::round(static_cast<double>(span) / downsamples()[level]));
  if (level_span * level_span > kMaxTilePixels) {
    return MakeInvalidArgumentError(
        path_.string(), ": has no level coarse enough to read a region of ", span, " x ", span,
        " level-0 pixels within the limit of ", kMaxTilePixels / 1'000'000, " megapixels");
  }
  absl::StatusOr<RgbImage> image =
      backend_.read_square(corner, level, static_cast<int>(level_span));
  // A concurrent write is the likely cause of a failed read, so it is reported first.
  for (const auto& [file, version] : file_versions_)
    ABSL_RETURN_IF_ERROR(AnnotateStatus(file.string(), version.ValidateUnchanged(file)));
  ABSL_RETURN_IF_ERROR(AnnotateStatus(path_.string(), image.status()));
  return ResizeImage(*std::move(image), {output_side, output_side});
}

}  // namespace slideaug
