#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/models/encoders/encoder_input.h"
#include "core/models/encoders/networks.h"
#include "core/runtime/lazy_graph_cache.h"

namespace slideaug {

absl::Status MakeEncoderOverflowError();

// A patch encoder that is loaded on one device. Thread-safe.
class Encoder {
 public:
  // Precision "auto" requires a cosine similarity of at least 0.995 to the fp32 features of
  // synthetic tissue. It never selects int8.
  static absl::StatusOr<std::unique_ptr<Encoder>> Create(const EncoderConfig& config,
                                                         std::string_view precision,
                                                         DeviceExecutor& executor);

  const std::string& name() const { return source_.name; }
  int64_t width() const { return width_; }
  // The side of the network's square input, in pixels.
  int input_size() const { return source_.input.input_size; }
  Placement placement() const { return placement_; }
  const std::string& architecture() const { return architecture_; }
  const std::string& digest() const { return digest_; }

  // Describes what, beside the weights, determines the features. Bags store this text as
  // `encoder_input`, so it must not change.
  std::string DescribeInput() const;

  // Returns the maximum number of images in one forward pass.
  int64_t GetMaxBatchSize() const;

  // Resizes and crops `image` to the network's input size, on the CPU.
  EncoderInput TransformInput(RgbImage image) const;

  // Returns float32 (N, D) features on the host. `inputs` must not be empty. Those that are not
  // transformed yet are transformed on the device.
  at::Tensor EncodeImages(std::span<const EncoderInput* const> inputs,
                          DeviceExecutor& executor) const;

  // Like EncodeImages, for contiguous uint8 (N, H, W, 3) `pixels` on the device. The features stay
  // there, and the call does not wait for the device.
  at::Tensor EncodePixels(const at::Tensor& pixels, DeviceExecutor& executor) const;

 private:
  absl::Status LoadNetwork(Placement placement);
  absl::Status ValidateFeatureWidth() const;
  // Calls `get_pixels(first_index, count)` for the input of each batch, at the input size.
  at::Tensor EncodeBatches(int64_t image_count,
                           absl::FunctionRef<at::Tensor(int64_t, int64_t)> get_pixels,
                           DeviceExecutor& executor) const;

  EncoderSource source_;
  std::string architecture_;
  std::string digest_;
  Placement placement_;
  EncoderNetwork network_;
  FunctionKey function_key_;              // Of `network_`.
  at::Tensor input_scale_, input_shift_;  // Normalise 8-bit values.
  int64_t width_ = 0;
};

}  // namespace slideaug
