#include "core/io/images/tiff/pyramid.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <span>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

// libvips writes an Orientation tag and no Software tag. Bio-Formats and tifffile, which store RGB
// under the same compression code, do the reverse.
bool IsLibvipsJpeg2000(TIFF* tiff) {
  constexpr int kLibvipsCompression = 33004;
  const char* software = nullptr;
  uint16_t orientation = 0;
  const TiffDirectory directory = TiffDirectory::FromHandle(tiff);
  return directory.compression == kLibvipsCompression && directory.sample_count == 3 &&
         TIFFGetField(tiff, TIFFTAG_SOFTWARE, &software) != 1 &&
         TIFFGetField(tiff, TIFFTAG_ORIENTATION, &orientation) == 1;
}

// Returns true if `image` is another scanned region, rather than a preview of `main_image`.
bool IsSeparateScan(const OmeImage& image, const OmeImage& main_image) {
  constexpr std::array kPreviewNames = {"label", "macro", "overview", "preview", "thumbnail"};
  if (std::ranges::any_of(kPreviewNames, [&](const char* name) {
        return absl::StrContainsIgnoreCase(image.name, name);
      }))
    return false;
  if (image.resolution && main_image.resolution)
    return image.resolution->x_mpp < 1.5 * main_image.resolution->x_mpp;
  return 3 * image.size.pixels() > main_image.size.pixels();
}

absl::Status ValidateSingleScan(std::span<const OmeImage> images) {
  const int64_t scan_count =
      1 + std::ranges::count_if(images.subspan(1), [&](const OmeImage& image) {
        return IsSeparateScan(image, images[0]);
      });
  if (scan_count == 1) return absl::OkStatus();
  return MakeInvalidArgumentError(
      "an OME-TIFF must hold one scanned image; got ", scan_count,
      "; write each series to a separate file, for example with `bfconvert -noflat -series N`");
}

absl::Status MakeChannelError(const OmeImage& image) {
  std::vector<std::string_view> names;
  for (const OmeChannel& channel : image.channels) {
    if (!channel.name.empty()) names.push_back(channel.name);
  }
  return MakeInvalidArgumentError(
      "has ", image.sample_count, " channels",
      names.empty() ? "" : absl::StrCat(" (", absl::StrJoin(names, ", "), ")"),
      " that are not declared as RGB, as in a fluorescence or multiplexed image; export an RGB "
      "image, or combine three 8-bit channels as red, green and blue with `vips bandjoin "
      "\"IN[page=0] IN[page=1] IN[page=2]\" rgb.v && vips copy rgb.v "
      "OUT.tif[tile,pyramid,keep=none] --interpretation srgb`");
}

// Returns the directories of level 0.
absl::StatusOr<std::vector<TiffDirectory>> SelectPlanes(
    const OmeImage& image, std::span<const TiffDirectory> directories) {
  std::vector<TiffDirectory> planes(3);
  for (const OmeChannel& channel : image.channels) {
    if (!channel.directory_index) return MakeChannelError(image);
    if (*channel.directory_index < 0 || *channel.directory_index >= std::ssize(directories)) {
      return absl::DataLossError(absl::StrCat("the file is truncated: its OME-XML refers to IFD ",
                                              *channel.directory_index, ", but it has ",
                                              directories.size()));
    }
    const TiffDirectory& directory = directories[*channel.directory_index];
    if (directory.HasColourSamples() && image.sample_count <= directory.sample_count)
      return std::vector{directory};
    if (image.channels.size() != 3 || !channel.rgb_index || directory.sample_count != 1 ||
        directory.photometric != PHOTOMETRIC_MINISBLACK)
      return MakeChannelError(image);
    planes[*channel.rgb_index] = directory;
  }
  if (std::ranges::contains(planes, uint64_t{0}, &TiffDirectory::offset))
    return MakeChannelError(image);
  return planes;
}

// Excludes labels and macro images. Each side of a level may be rounded in either direction.
bool IsReductionOf(const TiffDirectory& level, const TiffDirectory& base) {
  const auto [width, height] = level.size;
  if (width < 1 || height < 1 || width >= base.size.width ||
      level.sample_count != base.sample_count)
    return false;
  const double x_downsample = static_cast<double>(base.size.width) / width;
  const double y_downsample = static_cast<double>(base.size.height) / height;
  return std::abs(x_downsample / y_downsample - 1) <= 1.0 / width + 1.0 / height;
}

}  // namespace

std::vector<OmeImage> ReadOmeImages(TIFF* tiff) {
  const char* description = "";
  TIFFGetField(tiff, TIFFTAG_IMAGEDESCRIPTION, &description);
  std::vector<OmeImage> images = ParseOmeXml(description);
  if (!std::ranges::contains(images, TiffDirectory::FromHandle(tiff).size, &OmeImage::size))
    return {};
  std::ranges::stable_sort(images, std::greater(),
                           [](const OmeImage& image) { return image.size.pixels(); });
  return images;
}

absl::StatusOr<TiffPyramid> ReadTiffPyramid(TIFF* tiff) {
  TiffPyramid pyramid{.is_libvips_jpeg2000 = IsLibvipsJpeg2000(tiff)};
  const std::vector<OmeImage> images = ReadOmeImages(tiff);
  const std::vector<TiffDirectory> directories = ReadTopLevelDirectories(tiff);
  std::vector<TiffDirectory> base_planes = {directories[0]};
  if (!images.empty()) {
    ABSL_ASSIGN_OR_RETURN(base_planes, SelectPlanes(images[0], directories));
    ABSL_RETURN_IF_ERROR(ValidateSingleScan(images));
    pyramid.significant_bits = images[0].significant_bits;
  }
  pyramid.levels = {base_planes};
  // libvips 8.18 converts to YCbCr once more for each reduced level, which corrupts its colours.
  if (pyramid.is_libvips_jpeg2000) return pyramid;

  // The levels are the SubIFDs of each plane, or else the reduced top-level directories.
  std::vector<std::vector<TiffDirectory>> candidates(base_planes[0].subdirectory_offsets.size());
  for (size_t level_index = 0; level_index < candidates.size(); ++level_index) {
    for (const TiffDirectory& plane : base_planes) {
      if (level_index >= plane.subdirectory_offsets.size() ||
          TIFFSetSubDirectory(tiff, plane.subdirectory_offsets[level_index]) != 1) {
        return absl::DataLossError(
            absl::StrCat("the file is truncated: cannot read level ", level_index + 1));
      }
      candidates[level_index].push_back(TiffDirectory::FromHandle(tiff));
    }
  }
  if (candidates.empty() && base_planes.size() == 1) {
    for (const TiffDirectory& directory : directories) {
      if (directory.is_tiled && directory.is_reduced_resolution) candidates.push_back({directory});
    }
  }
  for (std::vector<TiffDirectory>& planes : candidates) {
    if (IsReductionOf(planes[0], base_planes[0])) pyramid.levels.push_back(std::move(planes));
  }
  std::ranges::stable_sort(pyramid.levels, std::greater(),
                           [](const auto& planes) { return planes[0].size.width; });
  return pyramid;
}

}  // namespace slideaug
