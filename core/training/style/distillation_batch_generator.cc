#include "core/training/style/distillation_batch_generator.h"

#include <algorithm>
#include <array>

#include "core/base/random.h"
#include "core/io/images/transforms.h"
#include "core/models/style/geometry.h"
#include "core/runtime/aten.h"
#include "core/training/style/image_tensors.h"
#include "core/training/style/luminance.h"
#include "core/training/training_run.h"

// The order of all random draws in this file is part of the seed contract.

namespace slideaug {
namespace {

// Hashed into the random key of each pooled style; part of the seed contract.
constexpr std::string_view kStyleKeyName = "style";

// The pool grows by one style per batch, so that a short run encodes only a few styles.
constexpr int64_t kInitialStyleCount = 32;
constexpr int64_t kMaxStyleCount = 16'384;
// The remaining styles are crops of tiles, as in the STRAP paper.
constexpr double kStyleImageProbability = 0.88;
// Sampled uniformly. Most served tiles are at most 256 pixels wide and have a factor of 4.
constexpr std::array kUpscaleFactors = {4, 4, 4, 4, 4, 4, 3, 2, 2, 1};
// The number of new batches between two uses of a batch.
constexpr int64_t kBatchReuseInterval = 32;

double SampleUniform(std::mt19937_64& generator) {
  return std::uniform_real_distribution()(generator);
}

// Most crops are close to the tile's native scale. A fifth are upscaled, as tiles smaller than 256
// pixels are in serving.
RgbImage SampleTileCrop(std::span<const RgbImage> tiles, int crop_size,
                        std::mt19937_64& generator) {
  const double scale_selector = SampleUniform(generator);
  double source_scale = 1;
  if (scale_selector < 0.2) source_scale = 0.15 + 0.85 * SampleUniform(generator);
  if (scale_selector > 0.6) source_scale = 1 + 1.5 * SampleUniform(generator);
  RgbImage crop = SampleRandomCrop(SampleImageByWidth(tiles, generator), source_scale * crop_size,
                                   crop_size, generator);
  const double jitter_strength = 0.35 * SampleUniform(generator);
  return ApplyColourJitter(std::move(crop), jitter_strength, generator);
}

}  // namespace

at::Tensor DistillationBatchGenerator::ComputeStyleStatistics(const RgbImage& style_image) const {
  const absl::StatusOr<StyleStatistics> statistics = [&] {
    const c10::InferenceMode inference_mode;
    return teacher_.ComputeStyleStatistics(style_image, executor_);
  }();
  TORCH_CHECK(statistics.ok(), statistics.status().message());
  return at::tensor(*statistics);
}

const at::Tensor& DistillationBatchGenerator::GetPooledStyle(size_t style_index) {
  style_pool_.resize(std::max(style_pool_.size(), style_index + 1));
  if (!style_pool_[style_index].defined()) {
    std::mt19937_64 generator(DeriveRandomKey(config_.options.seed, kStyleKeyName, style_index));
    const ImageSet& source = SampleUniform(generator) < kStyleImageProbability ? styles_ : tiles_;
    RgbImage crop = SampleStyleCrop(source.training, kStyleSize, generator);
    const double jitter_strength = 0.7 * SampleUniform(generator);
    style_pool_[style_index] =
        ComputeStyleStatistics(ApplyColourJitter(std::move(crop), jitter_strength, generator));
  }
  return style_pool_[style_index];
}

at::Tensor DistillationBatchGenerator::GetInitialStyleStatistics() {
  std::vector<at::Tensor> statistics(kInitialStyleCount);
  for (size_t i = 0; i < statistics.size(); ++i) statistics[i] = GetPooledStyle(i);
  return at::stack(statistics);
}

DistillationBatch DistillationBatchGenerator::RunTeacher(const std::vector<RgbImage>& tiles,
                                                         const at::Tensor& style_statistics,
                                                         const at::Tensor& alpha,
                                                         int upscale_factor) const {
  const at::Tensor pixels = UploadImages(tiles, executor_);
  const auto upload_tensor = [&](const at::Tensor& host_tensor) {
    return executor_.CopyToDevice(
        executor_.AllocateStagingTensor(host_tensor.sizes(), at::kFloat).copy_(host_tensor));
  };
  DistillationBatch batch{.tiles = ToUnitRange(pixels),
                          .style_statistics = upload_tensor(style_statistics),
                          .alpha = upload_tensor(alpha.unsqueeze(1)),
                          .upscale_factor = upscale_factor};
  const ImageSize tile_size = tiles[0].size;
  const TileSizes sizes{
      .input_size = tile_size,
      .working_size = {tile_size.width * upscale_factor, tile_size.height * upscale_factor},
      .output_size = tile_size};
  const StylizerOutput output = [&] {
    const c10::InferenceMode inference_mode;
    return teacher_.RunForwardPass(pixels, batch.style_statistics, batch.alpha, sizes, executor_);
  }();
  // Both conversions copy, because autograd cannot save tensors from inference mode.
  batch.target_images =
      BlendLuminance(ToUnitRange(output.pixels), batch.tiles, options_.tile_luminance_weight);
  batch.teacher_content_statistics = output.content_statistics.clone();
  return batch;
}

const DistillationBatch& DistillationBatchGenerator::GetTrainingBatch(int64_t step) {
  const int64_t newest_index = step / options_.steps_per_batch;
  const int64_t max_age = (options_.steps_per_batch - 1) * kBatchReuseInterval;
  batch_by_index_.erase(batch_by_index_.begin(),
                        batch_by_index_.lower_bound(newest_index - max_age));
  // The modulo applies only at the start of a run, before batches of every age exist.
  const int64_t age = step % options_.steps_per_batch * kBatchReuseInterval % (newest_index + 1);
  const int64_t batch_index = newest_index - age;
  if (!batch_by_index_.contains(batch_index))
    batch_by_index_.emplace(batch_index, GenerateTrainingBatch(batch_index));
  return batch_by_index_.at(batch_index);
}

DistillationBatch DistillationBatchGenerator::GenerateTrainingBatch(int64_t batch_index) {
  std::mt19937_64 generator(DeriveRandomKey(config_.options.seed, kTrainingKeyName, batch_index));
  const int64_t pool_size = std::min(kInitialStyleCount + batch_index, kMaxStyleCount);
  std::vector<RgbImage> tiles(config_.batch_size);
  std::vector<at::Tensor> style_statistics(config_.batch_size);
  std::vector<float> alphas(config_.batch_size);
  for (int i = 0; i < config_.batch_size; ++i) {
    tiles[i] = SampleTileCrop(tiles_.training, config_.crop_size, generator);
    style_statistics[i] = GetPooledStyle(generator() % pool_size);
    if (const double mix_weight = SampleUniform(generator) - 0.6; mix_weight > 0) {
      style_statistics[i] =
          style_statistics[i].lerp(GetPooledStyle(generator() % pool_size), mix_weight);
    }
    alphas[i] = static_cast<float>(std::clamp(3 * SampleUniform(generator) - 0.1, 0.0, 1.0));
  }
  const int upscale_factor = kUpscaleFactors[generator() % kUpscaleFactors.size()];
  return RunTeacher(tiles, at::stack(style_statistics), at::tensor(alphas), upscale_factor);
}

DistillationBatch DistillationBatchGenerator::GenerateValidationBatch(int batch_size, int crop_size,
                                                                      int upscale_factor) const {
  std::mt19937_64 generator(
      DeriveRandomKey(config_.options.seed, kValidationKeyName, upscale_factor));
  std::vector<RgbImage> tiles(batch_size);
  std::vector<at::Tensor> style_statistics(batch_size);
  for (int i = 0; i < batch_size; ++i) {
    tiles[i] = SampleRandomCrop(tiles_.validation[i % tiles_.validation.size()], crop_size,
                                crop_size, generator);
    style_statistics[i] =
        ComputeStyleStatistics(SampleStyleCrop(styles_.validation, kStyleSize, generator));
  }
  return RunTeacher(tiles, at::stack(style_statistics), at::ones({batch_size}), upscale_factor);
}

}  // namespace slideaug
