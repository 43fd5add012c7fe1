#include "core/models/style/stylizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

#include "core/base/status.h"
#include "core/io/images/synthetic.h"
#include "core/models/style/conditioning.h"
#include "core/ops/feature_maps.h"
#include "core/ops/images.h"
#include "core/ops/kernels/kernels.h"
#include "core/ops/resize.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

constexpr double kMinPsnrDecibels = 38;

// The stored weights use values in [0, 1], and feature maps contain 8-bit values minus
// kPixelOffset. The next two functions fold that conversion into the first and the last layer.
std::shared_ptr<const ConvNet> CreateEncoder(std::vector<ConvLayer> layers, Placement placement) {
  layers.front().conv = FoldInputScaling(layers.front().conv, 1 / 255.0, kPixelOffset / 255.0);
  return std::make_shared<ConvNet>(layers, placement);
}

ConvNet CreateDecoder(std::vector<ConvLayer> layers, Placement placement) {
  layers.back().conv = FoldOutputScaling(layers.back().conv, 255, -kPixelOffset);
  return {layers, placement};
}

// Resizing is idempotent, and identical on every device.
absl::StatusOr<at::Tensor> ResizeToStyleSize(const at::Tensor& pixels, ImageSize size) {
  ABSL_ASSIGN_OR_RETURN(const ImageSize working_size, ScaleToShortSide(size, kStyleSize));
  return ResizePixels(pixels, working_size, ResizeFilter::kBilinear);
}

// Ignores the padding channels after the first `channel_count`.
at::Tensor ComputeMapStatistics(const at::Tensor& maps, int64_t channel_count) {
  const auto [mean, variance] = ComputeChannelMoments(maps);
  return ComputeFeatureStatistics(mean.narrow(1, 0, channel_count),
                                  variance.narrow(1, 0, channel_count));
}

// Returns decibels. The images have the same size.
double ComputePsnr(const RgbImage& a, const RgbImage& b) {
  const double squared_error_sum =
      std::transform_reduce(a.bytes.begin(), a.bytes.end(), b.bytes.begin(), 0.0, std::plus(),
                            [](uint8_t x, uint8_t y) { return (x - y) * (x - y); });
  return 10 * std::log10(255.0 * 255 * static_cast<double>(a.bytes.size()) / squared_error_sum);
}

// The probes include a faint tile, because AdaIN amplifies its features, and their rounding errors,
// the most.
absl::StatusOr<std::vector<absl::StatusOr<RgbImage>>> StylizeProbeImages(const Stylizer& stylizer,
                                                                         DeviceExecutor& executor) {
  constexpr ImageSize kTileSize = {48, 48};
  const RgbImage stained_tile = GenerateSyntheticTissue(kTileSize, 1);
  const RgbImage faint_tile = GenerateSyntheticTissue(kTileSize, 2, 0.1);
  const RgbImage style_image = GenerateSyntheticPainting({kStyleSize, kStyleSize}, 3);
  ABSL_ASSIGN_OR_RETURN(const StyleStatistics statistics,
                        stylizer.ComputeStyleStatistics(style_image, executor));
  ABSL_ASSIGN_OR_RETURN(const TileSizes sizes,
                        stylizer.ComputeTileSizes(kTileSize, 4 * kTileSize.width));
  return stylizer.StylizeImages({{{&stained_tile, {statistics}}, {&faint_tile, {statistics}}}},
                                sizes, executor);
}

bool MeetsTolerance(const StyleNetwork& network, Placement placement, DeviceExecutor& executor) {
  const auto reference_images =
      StylizeProbeImages(Stylizer(network, {placement.device, at::kFloat}), executor);
  const auto candidate_images = StylizeProbeImages(Stylizer(network, placement), executor);
  return reference_images.ok() && candidate_images.ok() &&
         std::ranges::equal(*reference_images, *candidate_images,
                            [](const auto& reference, const auto& candidate) {
                              return reference.ok() && candidate.ok() &&
                                     ComputePsnr(*reference, *candidate) >= kMinPsnrDecibels;
                            });
}

// cuDNN creates a plan, and the executor a graph, for each batch size, so batch sizes are powers of
// two. Returns the size of the next batch for `tile_count` tiles. It pads them if that costs less
// than a further batch.
int64_t ChooseBatchSize(int64_t tile_count, int64_t max_batch_size) {
  const auto count = static_cast<uint64_t>(std::min(tile_count, max_batch_size));
  const bool is_padding_cheap =
      std::cmp_less_equal(8 * (std::bit_ceil(count) - count), max_batch_size);
  return static_cast<int64_t>(is_padding_cheap ? std::bit_ceil(count) : std::bit_floor(count));
}

}  // namespace

absl::Status MakeStyleOverflowError() {
  return absl::OutOfRangeError("the style network overflowed; use --precision fp32");
}

absl::StatusOr<RgbImage> ResizeStyleImage(const RgbImage& style_image) {
  ABSL_ASSIGN_OR_RETURN(const at::Tensor pixels,
                        ResizeToStyleSize(ViewImageAsTensor(style_image), style_image.size));
  return ToImage(pixels[0]);
}

absl::StatusOr<std::unique_ptr<Stylizer>> Stylizer::Create(const ModelFile& file,
                                                           std::string_view precision,
                                                           DeviceExecutor& executor) {
  ABSL_ASSIGN_OR_RETURN(const StyleNetwork network, StyleNetwork::FromFile(file));
  const auto meets_tolerance = [&](Placement candidate) {
    return IsConvFasterThanFp32(candidate) && MeetsTolerance(network, candidate, executor);
  };
  ABSL_ASSIGN_OR_RETURN(
      const Placement placement,
      ChoosePlacement(executor.device(), precision, /*int8_group_count=*/0, meets_tolerance));
  return std::make_unique<Stylizer>(network, placement);
}

Stylizer::Stylizer(const StyleNetwork& network, Placement placement)
    : placement_(placement),
      unshuffle_factor_(network.unshuffle_factor()),
      style_channel_count_(network.style_channel_count()),
      feature_channel_count_(network.encoder.back().conv.weight.size(0)),
      style_encoder_digest_(network.ComputeStyleEncoderDigest()),
      encoder_(CreateEncoder(network.encoder, placement)),
      style_encoder_(network.student ? CreateEncoder(network.style_encoder(), placement)
                                     : encoder_),
      decoder_(CreateDecoder(network.decoder, placement)),
      conditioner_(network.student ? ToDevice(network.student->conditioner, placement.device)
                                   : TensorMap()) {}

double Stylizer::GetBatchFraction(TileSizes sizes) const {
  // Batching does not increase throughput on a CPU.
  const int batch_pixel_count =
      placement_.device.is_cuda() ? 1024 * 1024 * unshuffle_factor_ * unshuffle_factor_ : 1;
  return static_cast<double>(sizes.GetMaxPixelCount()) / batch_pixel_count;
}

int64_t Stylizer::GetMaxBatchSize(TileSizes sizes) const {
  return static_cast<int64_t>(
      std::bit_floor(std::max<uint64_t>(1, static_cast<uint64_t>(1 / GetBatchFraction(sizes)))));
}

absl::StatusOr<TileSizes> Stylizer::ComputeTileSizes(ImageSize tile_size, int content_size,
                                                     int output_size) const {
  // A student works as close to the tile's resolution as its maximum upscale factor allows.
  const int min_working_side =
      is_student() ? (content_size - 1) / StyleNetwork::Student::kMaxUpscaleFactor + 1
                   : content_size;
  const int working_side =
      std::clamp(std::min(tile_size.width, tile_size.height), min_working_side, content_size);
  TileSizes sizes{.input_size = tile_size,
                  .output_size = tile_size,
                  .upscale_factor = static_cast<double>(content_size) / working_side};
  ABSL_ASSIGN_OR_RETURN(sizes.working_size, ScaleToShortSide(tile_size, working_side));
  if (output_size > 0) {
    ABSL_ASSIGN_OR_RETURN(sizes.output_size, ScaleToShortSide(tile_size, output_size));
  }
  return sizes;
}

absl::StatusOr<StyleStatistics> Stylizer::ComputeStyleStatistics(const RgbImage& style_image,
                                                                 DeviceExecutor& executor) const {
  ABSL_ASSIGN_OR_RETURN(
      const at::Tensor pixels,
      ResizeToStyleSize(UploadImages({{&style_image}}, executor), style_image.size));
  const at::Tensor features = (*style_encoder_)(
      ConvertPixelsToFeatureMaps(pixels, /*unshuffle_factor=*/1, placement_.dtype, executor),
      executor);
  const at::Tensor statistics =
      executor.CopyToHost({ComputeMapStatistics(features, style_channel_count_)})[0];
  if (!statistics.isfinite().all().item<bool>()) return MakeStyleOverflowError();
  const float* values = statistics.data_ptr<float>();
  return StyleStatistics(values, values + statistics.numel());
}

StylizerOutput Stylizer::RunNetwork(const at::Tensor& pixels, const at::Tensor& style_statistics,
                                    const at::Tensor& alpha, double upscale_factor,
                                    DeviceExecutor& executor) const {
  at::Tensor features = (*encoder_)(
      ConvertPixelsToFeatureMaps(pixels, unshuffle_factor_, placement_.dtype, executor), executor);
  const at::Tensor content_statistics = ComputeMapStatistics(features, feature_channel_count_);
  const std::vector<Modulation> modulations =
      is_student()
          ? ComputeStudentConditioning(conditioner_, content_statistics, style_statistics, alpha,
                                       upscale_factor)
                .modulations
          : std::vector{ComputeAdaInModulation(content_statistics, style_statistics, alpha)};
  const PixelBatch decoded =
      ConvertFeatureMapsToPixels(decoder_(std::move(features), executor, modulations),
                                 unshuffle_factor_, GetImageSize(pixels));
  // A ReLU can replace NaN with zero, so the encoder's output is also checked. Multiplying by zero
  // gives NaN, which converts to true, exactly for non-finite values.
  return {.pixels = decoded.pixels,
          .overflow_mask = decoded.non_finite_mask.logical_or(content_statistics.sum(1) * 0),
          .content_statistics = content_statistics};
}

StylizerOutput Stylizer::RunForwardPass(const at::Tensor& pixels,
                                        const at::Tensor& style_statistics, const at::Tensor& alpha,
                                        TileSizes sizes, DeviceExecutor& executor) const {
  // Resizing uploads its filter, so it cannot be part of a graph.
  const std::array inputs = {ResizePixels(pixels, sizes.working_size, ResizeFilter::kBilinear),
                             style_statistics, alpha};
  const TensorFunction run_network = [&](std::span<const at::Tensor> tensors) {
    const StylizerOutput output =
        RunNetwork(tensors[0], tensors[1], tensors[2], sizes.upscale_factor, executor);
    return std::vector{output.pixels, output.overflow_mask, output.content_statistics};
  };
  // The kernels of a larger network or tile take much longer than their launches.
  const bool is_limited_by_launches = is_student() && GetBatchFraction(sizes) <= 1;
  const std::vector<at::Tensor> outputs =
      is_limited_by_launches
          ? RunWithLazyGraph(executor, {function_key_.network_id, sizes.upscale_factor}, inputs,
                             run_network)
          : run_network(inputs);
  return {ResizePixels(outputs[0], sizes.output_size, ResizeFilter::kLanczos), outputs[1],
          outputs[2]};
}

StylizerOutput Stylizer::StylizePixels(const at::Tensor& pixels, std::span<const Style> styles,
                                       TileSizes sizes, DeviceExecutor& executor) const {
  std::vector<at::Tensor> pixel_batches;
  std::vector<at::Tensor> overflow_masks;
  for (int64_t first_index = 0; first_index < std::ssize(styles);) {
    const int64_t remaining_count = std::ssize(styles) - first_index;
    const int64_t batch_size = ChooseBatchSize(remaining_count, GetMaxBatchSize(sizes));
    const int64_t count = std::min(batch_size, remaining_count);
    // Each row contains the style statistics and alpha of one tile.
    const at::Tensor host_parameters =
        executor.AllocateStagingTensor({batch_size, 2 * style_channel_count_ + 1}, at::kFloat);
    auto* destination = host_parameters.data_ptr<float>();
    for (int64_t i = 0; i < batch_size; ++i) {
      const Style& style = styles[first_index + std::min(i, count - 1)];
      destination = std::ranges::copy(style.statistics, destination).out;
      *destination++ = style.alpha;
    }
    const std::vector<at::Tensor> statistics_and_alpha =
        executor.CopyToDevice(host_parameters).split(2 * style_channel_count_, 1);
    const StylizerOutput output =
        RunForwardPass(PadBatch(pixels.narrow(0, first_index, count), batch_size),
                       statistics_and_alpha[0], statistics_and_alpha[1], sizes, executor);
    pixel_batches.push_back(output.pixels.narrow(0, 0, count));
    overflow_masks.push_back(output.overflow_mask.narrow(0, 0, count));
    first_index += count;
  }
  return {ConcatenateBatches(pixel_batches), ConcatenateBatches(overflow_masks)};
}

std::vector<absl::StatusOr<RgbImage>> Stylizer::StylizeImages(std::span<const Request> requests,
                                                              TileSizes sizes,
                                                              DeviceExecutor& executor) const {
  const std::vector<const RgbImage*> content_images(
      std::from_range, requests | std::views::transform(&Request::content_image));
  const std::vector<Style> styles(std::from_range,
                                  requests | std::views::transform(&Request::style));
  const StylizerOutput output =
      StylizePixels(UploadImages(content_images, executor), styles, sizes, executor);

  const std::vector<at::Tensor> host_tensors =
      executor.CopyToHost({output.pixels, output.overflow_mask});
  const at::Tensor& host_pixels = host_tensors[0];
  const bool* overflow_flags = host_tensors[1].data_ptr<bool>();
  std::vector<absl::StatusOr<RgbImage>> images(requests.size(), MakeStyleOverflowError());
  for (int64_t i = 0; i < std::ssize(images); ++i) {
    if (!overflow_flags[i]) images[i] = ToImage(host_pixels[i]);
  }
  return images;
}

}  // namespace slideaug
