#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/weights/model_file.h"
#include "core/ops/conv_net.h"
#include "core/runtime/tensors.h"

namespace slideaug {

// The weights of a style model, whose input and output are RGB in [0, 1]. The style modulates the
// encoder's output, which is then decoded. The model is either an AdaIN network of any width and
// depth, or a student distilled from one. See docs/methods.md.
struct StyleNetwork {
  static constexpr std::string_view kKind = "style";

  struct Student {
    // A student's input and output store each block of 2 x 2 pixels in the channels.
    static constexpr int kUnshuffleFactor = 2;
    // The maximum ratio of the teacher's working size to the student's.
    static constexpr int kMaxUpscaleFactor = 4;

    std::vector<ConvLayer> style_encoder;  // The teacher's encoder, so that both share style banks.
    TensorMap conditioner;                 // See conditioning.h.
  };

  std::vector<ConvLayer> encoder;
  std::vector<ConvLayer> decoder;
  std::optional<Student> student;

  static absl::StatusOr<StyleNetwork> FromFile(const ModelFile& file);
  ModelFile ToFile() const;

  // Checks that the channel counts of consecutive layers match, and that the decoder has as many
  // upsampling layers as the encoder has pooling layers.
  absl::Status Validate() const;

  const std::vector<ConvLayer>& style_encoder() const {
    return student ? student->style_encoder : encoder;
  }
  int64_t style_channel_count() const { return style_encoder().back().conv.weight.size(0); }
  int unshuffle_factor() const { return student ? Student::kUnshuffleFactor : 1; }

  // Models with equal digests compute equal statistics for a style.
  std::string ComputeStyleEncoderDigest() const;
};

// Returns the tensors of `layers` under the names "0.weight", "0.bias", "1.weight" and so on.
TensorMap GetLayerTensors(const std::vector<ConvLayer>& layers);
// Returns `layers` with their tensors replaced by `tensors`, which has those names.
std::vector<ConvLayer> ReplaceLayerTensors(std::vector<ConvLayer> layers, const TensorMap& tensors);

// Returns the layer that computes conv(matrix * x + shift). The result is exact with reflection
// padding; it would not be with zero padding.
ConvWeights FoldInputAffine(const ConvWeights& conv, const at::Tensor& matrix,
                            const at::Tensor& shift);

// Returns the layer that computes conv(scale * x + shift). Differentiable.
ConvWeights FoldInputScaling(const ConvWeights& conv, double scale, double shift);

// Returns the layer that computes scale * conv(x) + shift, without a ReLU. Differentiable.
ConvWeights FoldOutputScaling(const ConvWeights& conv, double scale, double shift);

}  // namespace slideaug
