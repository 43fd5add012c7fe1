#include "core/io/slides/openslide_backend.h"

#include <openslide/openslide.h>

#include <algorithm>
#include <cmath>
#include <opencv2/imgproc.hpp>

#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "core/io/images/mat.h"
#include "core/io/images/tiff/directory.h"
#include "core/io/images/tiff/reader.h"
#include "core/io/slides/dicom.h"

namespace slideaug {
namespace {

constexpr size_t kCacheBytes = 64 << 20;

// All slides share one tile cache, so that memory use is independent of the number of open slides.
openslide_cache_t* GetSharedCache() {
  static openslide_cache_t* const cache = openslide_cache_create(kCacheBytes);
  return cache;
}

absl::Status GetOpenSlideStatus(openslide_t* handle) {
  const char* error = openslide_get_error(handle);
  return error == nullptr ? absl::OkStatus() : absl::DataLossError(error);
}

std::string_view GetProperty(openslide_t* handle, const char* name) {
  return absl::NullSafeStringView(openslide_get_property_value(handle, name));
}

// Returns 0 unless the property is a positive number.
double GetPositiveProperty(openslide_t* handle, const char* name) {
  double value = 0;
  return absl::SimpleAtod(GetProperty(handle, name), &value) && std::isfinite(value) && value > 0
             ? value
             : 0;
}

Area ReadBounds(openslide_t* handle) {
  Area bounds;
  openslide_get_level0_dimensions(handle, &bounds.width, &bounds.height);
  for (const auto& [name, field] : {std::pair{OPENSLIDE_PROPERTY_NAME_BOUNDS_X, &bounds.x},
                                    {OPENSLIDE_PROPERTY_NAME_BOUNDS_Y, &bounds.y},
                                    {OPENSLIDE_PROPERTY_NAME_BOUNDS_WIDTH, &bounds.width},
                                    {OPENSLIDE_PROPERTY_NAME_BOUNDS_HEIGHT, &bounds.height}}) {
    if (const double value = GetPositiveProperty(handle, name); value > 0)
      *field = std::llround(value);
  }
  return bounds;
}

std::optional<Resolution> ReadResolution(openslide_t* handle) {
  const double x_mpp = GetPositiveProperty(handle, OPENSLIDE_PROPERTY_NAME_MPP_X);
  const double y_mpp = GetPositiveProperty(handle, OPENSLIDE_PROPERTY_NAME_MPP_Y);
  if (x_mpp == 0) return std::nullopt;
  return Resolution{x_mpp, y_mpp > 0 ? y_mpp : x_mpp};
}

std::vector<StoredLevel> ReadStoredLevels(std::span<const Path> files, std::string_view vendor) {
  std::vector<StoredLevel> levels;
  if (vendor == "dicom") {
    for (const Path& file : files) {
      if (const std::optional<StoredLevel> level = ReadDicomLevel(file)) levels.push_back(*level);
    }
  } else if (const TiffHandle tiff = OpenTiff(files[0])) {
    for (const TiffDirectory& directory : ReadTopLevelDirectories(tiff.get())) {
      if (directory.is_tiled)
        levels.push_back({directory.size.width, HasUndeclaredYCbCr(tiff.get(), directory)});
    }
  }
  return levels;
}

// Uses the nearest width, because some drivers crop a stored level or embed it in a larger canvas.
bool IsYCbCrLevel(openslide_t* handle, int level, std::span<const StoredLevel> stored_levels) {
  int64_t width = 0;
  int64_t height = 0;
  openslide_get_level_dimensions(handle, level, &width, &height);
  const auto nearest = std::ranges::min_element(
      stored_levels, {}, [&](const StoredLevel& stored) { return std::abs(stored.width - width); });
  return nearest != stored_levels.end() && nearest->has_undeclared_ycbcr;
}

// Converts OpenSlide's premultiplied ARGB to three channels. Modifies the pixels of `argb`.
RgbImage CompositeOnBackground(cv::Mat argb, uint32_t background) {
  const std::span pixels(argb.ptr<uint32_t>(), argb.total());
  uint32_t common_bits = ~0U;
  for (const uint32_t pixel : pixels) common_bits &= pixel;
  if (const bool is_opaque = common_bits >> 24 == 0xFF; !is_opaque) {
    for (uint32_t& pixel : pixels) {
      const uint32_t transparency = 255 - (pixel >> 24);
      for (const int shift : {0, 8, 16})
        pixel += ((background >> shift & 0xFF) * transparency + 127) / 255 << shift;
    }
  }
  RgbImage image = CreateWhiteImage({argb.cols, argb.rows});
  cv::cvtColor(argb, AsMat(image), cv::COLOR_BGRA2RGB);
  return image;
}

// In these formats, level 0 is the first directory's tiles on a regular grid. Decoding them to RGB
// gives OpenSlide's pixels without its ARGB compositing, which costs more than the decoding.
std::optional<TiffReader> OpenDirectReader(const Path& file, const SlideBackend& backend) {
  if (backend.vendor != "aperio" && backend.vendor != "generic-tiff") return std::nullopt;
  absl::StatusOr<TiffReader> reader = TiffReader::OpenStrictJpegLevel(file);
  if (!reader.ok()) return std::nullopt;
  const ImageSize size = reader->ListLevelSizes()[0];
  if (size.width != backend.bounds.width || size.height != backend.bounds.height)
    return std::nullopt;
  return *std::move(reader);
}

}  // namespace

std::string DetectOpenSlideVendor(const Path& file) {
  return std::string(absl::NullSafeStringView(openslide_detect_vendor(file.c_str())));
}

absl::StatusOr<SlideBackend> OpenWithOpenSlide(std::span<const Path> files) {
  openslide_t* const raw_handle = openslide_open(files[0].c_str());
  if (raw_handle == nullptr) {
    return MakeInvalidArgumentError(
        "not a slide format that OpenSlide supports, or the file is truncated");
  }
  const std::shared_ptr<openslide_t> handle(raw_handle, openslide_close);
  ABSL_RETURN_IF_ERROR(GetOpenSlideStatus(raw_handle));
  openslide_set_cache(raw_handle, GetSharedCache());
  SlideBackend backend{.vendor{GetProperty(raw_handle, OPENSLIDE_PROPERTY_NAME_VENDOR)},
                       .bounds = ReadBounds(raw_handle),
                       .resolution = ReadResolution(raw_handle)};
  const std::vector<StoredLevel> stored_levels = ReadStoredLevels(files, backend.vendor);
  std::vector<bool> is_ycbcr_by_level;
  for (int level = 0; level < openslide_get_level_count(raw_handle); ++level) {
    if (level > 0) backend.downsamples.push_back(openslide_get_level_downsample(raw_handle, level));
    is_ycbcr_by_level.push_back(IsYCbCrLevel(raw_handle, level, stored_levels));
  }
  uint32_t background_rgb = 0;
  if (!absl::SimpleHexAtoi(GetProperty(raw_handle, OPENSLIDE_PROPERTY_NAME_BACKGROUND_COLOR),
                           &background_rgb))
    background_rgb = 0xFFFFFF;

  const std::optional<TiffReader> direct_reader =
      is_ycbcr_by_level[0] ? std::nullopt : OpenDirectReader(files[0], backend);
  backend.read_square = [handle, direct_reader, is_ycbcr_by_level, background_rgb](
                            Point corner, int level, int side) -> absl::StatusOr<RgbImage> {
    if (level == 0 && direct_reader) {
      absl::StatusOr<RgbImage> image =
          direct_reader->ReadRegion(0, {corner.x, corner.y, side, side});
      if (image.ok()) return image;
    }
    constexpr uint32_t kWhiteYCbCr = 0xFF8080;
    cv::Mat argb(side, side, CV_8UC4);
    openslide_read_region(handle.get(), argb.ptr<uint32_t>(), corner.x, corner.y, level, side,
                          side);
    // A failed read fills `argb` with zeros, which are indistinguishable from an unscanned area.
    ABSL_RETURN_IF_ERROR(GetOpenSlideStatus(handle.get()));
    const bool is_ycbcr = is_ycbcr_by_level[level];
    RgbImage image = CompositeOnBackground(argb, is_ycbcr ? kWhiteYCbCr : background_rgb);
    if (is_ycbcr) ConvertYCbCrToRgb(AsMat(image));
    return image;
  };
  return backend;
}

}  // namespace slideaug
