#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/rgb_image.h"
#include "core/models/style/geometry.h"
#include "core/models/style/network.h"
#include "core/runtime/lazy_graph_cache.h"

namespace slideaug {

// The style encoder's channel means, followed by its channel standard deviations.
using StyleStatistics = std::vector<float>;

// Resizes a style image on the CPU to the size at which its statistics are computed. The result has
// exactly the same statistics as `style_image`, for every model and device.
absl::StatusOr<RgbImage> ResizeStyleImage(const RgbImage& style_image);

absl::Status MakeStyleOverflowError();

// Tensors on the device.
struct StylizerOutput {
  at::Tensor pixels;              // uint8 (N, H, W, 3)
  at::Tensor overflow_mask;       // bool (N): true for each image with a non-finite activation.
  at::Tensor content_statistics;  // The statistics of the encoder's output.
};

// Runs STRAP with a network that is loaded on one device: resizes to the working size, encodes,
// applies the style statistics, decodes, clamps and resizes to the output size. Thread-safe.
class Stylizer {
 public:
  struct Style {
    std::span<const float> statistics;
    float alpha = 1;
  };

  struct Request {
    const RgbImage* content_image;
    Style style;
  };

  // Precision "auto" requires a PSNR of at least 38 dB against fp32 on both stained and faint
  // synthetic tissue, which is 3 dB above the documented bound for real tiles.
  static absl::StatusOr<std::unique_ptr<Stylizer>> Create(const ModelFile& file,
                                                          std::string_view precision,
                                                          DeviceExecutor& executor);

  Stylizer(const StyleNetwork& network, Placement placement);

  int64_t style_channel_count() const { return style_channel_count_; }
  const std::string& style_encoder_digest() const { return style_encoder_digest_; }
  Placement placement() const { return placement_; }

  // The fraction of a full batch that one tile occupies. It may exceed 1.
  double GetBatchFraction(TileSizes sizes) const;
  // A power of two.
  int64_t GetMaxBatchSize(TileSizes sizes) const;

  // `content_size` and `output_size` are short sides. An `output_size` of 0 keeps `tile_size`.
  absl::StatusOr<TileSizes> ComputeTileSizes(ImageSize tile_size, int content_size,
                                             int output_size = 0) const;

  absl::StatusOr<StyleStatistics> ComputeStyleStatistics(const RgbImage& style_image,
                                                         DeviceExecutor& executor) const;

  // All content images must have the same size.
  std::vector<absl::StatusOr<RgbImage>> StylizeImages(std::span<const Request> requests,
                                                      TileSizes sizes,
                                                      DeviceExecutor& executor) const;

  // The device stage of StylizeImages, for any number of tiles. `pixels` is contiguous uint8
  // (N, H, W, 3) on the device. Never waits for the device. `content_statistics` is not set.
  StylizerOutput StylizePixels(const at::Tensor& pixels, std::span<const Style> styles,
                               TileSizes sizes, DeviceExecutor& executor) const;

  // Runs one batch of StylizePixels.
  StylizerOutput RunForwardPass(const at::Tensor& pixels, const at::Tensor& style_statistics,
                                const at::Tensor& alpha, TileSizes sizes,
                                DeviceExecutor& executor) const;

 private:
  bool is_student() const { return !conditioner_.empty(); }
  // `pixels` and the result have the working size.
  StylizerOutput RunNetwork(const at::Tensor& pixels, const at::Tensor& style_statistics,
                            const at::Tensor& alpha, double upscale_factor,
                            DeviceExecutor& executor) const;

  FunctionKey function_key_ = FunctionKey::Create();
  Placement placement_;
  int unshuffle_factor_;
  int64_t style_channel_count_;
  int64_t feature_channel_count_;
  std::string style_encoder_digest_;
  std::shared_ptr<const ConvNet> encoder_;
  std::shared_ptr<const ConvNet> style_encoder_;  // Equals `encoder_` except in a student.
  ConvNet decoder_;
  TensorMap conditioner_;  // Empty except in a student.
};

}  // namespace slideaug
