#pragma once

#include <random>
#include <span>

#include "core/base/rgb_image.h"

namespace slideaug {

// Crops a random square of `source_side` pixels (clamped to the image), resizes it to `output_side`
// and applies a random quarter-turn rotation and flip.
RgbImage SampleRandomCrop(const RgbImage& image, double source_side, int output_side,
                          std::mt19937_64& generator);

// Randomly perturbs contrast, brightness and channel mixing. A `strength` of 0 is the identity, and
// 1 is a strong perturbation.
RgbImage ApplyColourJitter(RgbImage image, double strength, std::mt19937_64& generator);

// Downscales `image` if its short side exceeds `max_short_side`, preserving the aspect ratio.
RgbImage DownscaleImage(RgbImage image, int max_short_side);

// Uses area averaging for downscaling and bilinear interpolation for upscaling.
RgbImage ResizeImage(RgbImage image, ImageSize size);

// Returns the central region of at most `max_side` x `max_side` pixels.
RgbImage CropCentre(const RgbImage& image, int max_side);

// Arranges equally sized images in row-major order, separated by `gap_pixels` white pixels.
RgbImage CreateImageGrid(std::span<const RgbImage> images, int column_count, int gap_pixels = 0);

// Disables OpenCV's thread pool for the whole process. Use it when the application already
// processes one image per thread, since the pool would oversubscribe the CPU.
void DisableImageThreadPool();

}  // namespace slideaug
