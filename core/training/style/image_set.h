#pragma once

#include <random>
#include <span>
#include <string>
#include <vector>

#include "core/base/rgb_image.h"
#include "core/training/style/style_training.h"

namespace slideaug {

// Decoded training images, of which a tenth are held out for validation. A large collection is
// randomly subsampled and cropped, so that the set uses less than 1 GB.
struct ImageSet {
  // To limit memory, tiles are only cropped, which preserves their scale. Styles are downscaled
  // first, which preserves their field of view.
  enum class Kind : uint8_t { kTiles, kStyles };

  static absl::StatusOr<ImageSet> Load(const StyleTrainingConfig& config, Kind kind);

  // Hashes every pixel of the training and validation images.
  std::string ComputePixelDigest() const;
  // Identifies the training images in a checkpoint of 0.3.0.
  std::string ComputeV1Fingerprint() const;

  std::vector<RgbImage> training;
  std::vector<RgbImage> validation;
};

// Returns text such as "75 tiles and 15 styles, with 8 and 1 more held out". It is stored in the
// model's provenance, so it affects the model's digest.
std::string DescribeImageSets(const ImageSet& tiles, const ImageSet& styles);

// Selects an image with a probability proportional to its width.
const RgbImage& SampleImageByWidth(std::span<const RgbImage> images, std::mt19937_64& generator);

// Returns a random square crop of a random style image, resized to `crop_size` pixels.
RgbImage SampleStyleCrop(std::span<const RgbImage> styles, int crop_size,
                         std::mt19937_64& generator);

}  // namespace slideaug
