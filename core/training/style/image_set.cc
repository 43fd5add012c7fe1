#include "core/training/style/image_set.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/digest.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "core/io/images/codec.h"
#include "core/io/images/transforms.h"

namespace slideaug {
namespace {

constexpr size_t kMaxImageCount = 4096;
constexpr double kMaxTotalPixelCount = 1 << 28;
constexpr int kMaxStyleShortSide = 512;
constexpr size_t kFingerprintBytesPerImage = 4096;

}  // namespace

absl::StatusOr<ImageSet> ImageSet::Load(const StyleTrainingConfig& config, Kind kind) {
  std::vector<Path> image_paths;
  for (const Path& source_path : kind == Kind::kTiles ? config.tile_paths : config.style_paths) {
    ABSL_ASSIGN_OR_RETURN(const FileListing listing, ListDirectory(source_path, kImageExtensions));
    config.options.on_note(listing.DescribeSkippedFiles());
    image_paths.append_range(listing.paths);
  }
  std::ranges::shuffle(image_paths, std::mt19937_64(config.options.seed));
  image_paths.resize(std::min(image_paths.size(), kMaxImageCount));
  const auto max_side = static_cast<int>(
      std::sqrt(kMaxTotalPixelCount / static_cast<double>(image_paths.size() + 1)));

  ImageSet images;
  for (const Path& path : image_paths) {
    absl::StatusOr<RgbImage> image = ReadImage(path);
    if (!image.ok()) {
      config.on_image_skipped(image.status());
      continue;
    }
    if (kind == Kind::kStyles)
      image = DownscaleImage(*std::move(image), std::min(max_side, kMaxStyleShortSide));
    const bool is_validation = (images.training.size() + images.validation.size()) % 10 == 0;
    (is_validation ? images.validation : images.training).push_back(CropCentre(*image, max_side));
  }
  if (images.training.empty()) {
    return MakeInvalidArgumentError(
        kind == Kind::kTiles ? "--tiles" : "--styles",
        " must contain at least 2 readable images, because one is held out for validation; got ",
        images.validation.size());
  }
  return images;
}

std::string ImageSet::ComputePixelDigest() const {
  DigestBuilder builder;
  for (const std::vector<RgbImage>* images : {&training, &validation}) {
    for (const RgbImage& image : *images) builder.AddFields(image.size.width, image.bytes);
  }
  return builder.GetDigest();
}

std::string ImageSet::ComputeV1Fingerprint() const {
  uint64_t hash = training.size();
  for (const RgbImage& image : training) {
    hash = DeriveRandomKey(hash, std::string_view(image.bytes).substr(0, kFingerprintBytesPerImage),
                           0);
  }
  return absl::StrCat(hash, " ");
}

std::string DescribeImageSets(const ImageSet& tiles, const ImageSet& styles) {
  return absl::StrCat(tiles.training.size(), " tiles and ", styles.training.size(),
                      " styles, with ", tiles.validation.size(), " and ", styles.validation.size(),
                      " more held out");
}

const RgbImage& SampleImageByWidth(std::span<const RgbImage> images, std::mt19937_64& generator) {
  const int max_width = std::ranges::max_element(images, {}, [](const RgbImage& image) {
                          return image.size.width;
                        })->size.width;
  // Rejection sampling.
  while (true) {
    const RgbImage& image = images[generator() % images.size()];
    if (std::cmp_less(generator() % max_width, image.size.width)) return image;
  }
}

RgbImage SampleStyleCrop(std::span<const RgbImage> styles, int crop_size,
                         std::mt19937_64& generator) {
  const RgbImage& image = styles[generator() % styles.size()];
  const double side_fraction = std::uniform_real_distribution(0.35, 1.0)(generator);
  return SampleRandomCrop(image, side_fraction * std::min(image.size.width, image.size.height),
                          crop_size, generator);
}

}  // namespace slideaug
