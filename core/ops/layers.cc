#include "core/ops/layers.h"

#include <ATen/Context.h>
#include <ATen/ops/_convolution.h>

#include <array>
#include <utility>

#include "core/ops/feature_maps.h"
#include "core/ops/int8.h"
#include "core/ops/onednn.h"
#include "core/ops/winograd.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

class TorchDense : public Dense {
 public:
  TorchDense(at::Tensor weight, Epilogue epilogue, bool trainable)
      : weight_(std::move(weight)), epilogue_(epilogue), trainable_(trainable) {}

  at::Tensor operator()(const at::Tensor& input, const at::Tensor& addend) const override {
    if (epilogue_ == Epilogue::kAccumulate && !trainable_) return addend.addmm_(input, weight_.t());
    // With a bias vector, addmm calls cuBLASLt, which uses TF32 if the process allows it and
    // ignores NoTF32Guard.
    if (input.is_cuda() && input.scalar_type() == at::kFloat) {
      const at::Tensor output = input.mm(weight_.t()).add_(addend);
      return epilogue_ == Epilogue::kBiasGelu ? at::gelu(output, "tanh") : output;
    }
    if (epilogue_ != Epilogue::kBiasGelu) return at::addmm(addend, input, weight_.t());
    // The fused operator uses the tanh approximation of GELU only with cuBLAS.
    if (input.is_cuda() && !trainable_)
      return at::_addmm_activation(addend, input, weight_.t(), 1, 1, /*use_gelu=*/true);
    return at::gelu(at::addmm(addend, input, weight_.t()), "tanh");
  }

 private:
  at::Tensor weight_;
  Epilogue epilogue_;
  bool trainable_;
};

// Never uses TF32, regardless of the process-wide setting, because fp32 is the reference precision.
class TorchConv : public NhwcConv {
 public:
  TorchConv(const ConvWeights& weights, ConvOptions options, Placement placement)
      : weight_(weights.weight.to(placement.dtype)
                    .contiguous(at::MemoryFormat::ChannelsLast)
                    .to(placement.device)),
        bias_(weights.bias.to(placement.dtype).to(placement.device)),
        relu_(weights.relu),
        options_(options) {}

  at::Tensor operator()(const at::Tensor& input, at::Tensor addend) const override {
    const std::array<int64_t, 2> stride = {options_.stride, options_.stride};
    const std::array<int64_t, 2> padding = {(weight_.size(2) - 1) / 2, (weight_.size(2) - 1) / 2};
    const at::Tensor nchw_input = input.permute({0, 3, 1, 2});
    at::Tensor output;
    if (CanFuseRelu(input)) {
      output = at::cudnn_convolution_relu(nchw_input, weight_, bias_, stride, padding,
                                          /*dilation=*/{1, 1}, /*groups=*/1);
    } else {
      const at::Context& context = at::globalContext();
      output = at::_convolution(nchw_input, weight_, bias_, stride, padding, /*dilation=*/{1, 1},
                                /*transposed=*/false, /*output_padding=*/{0, 0},
                                options_.group_count, context.benchmarkCuDNN(),
                                context.deterministicCuDNN() || context.deterministicAlgorithms(),
                                context.userEnabledCuDNN(), /*allow_tf32=*/false);
      if (options_.accumulate) output.add_(addend.permute({0, 3, 1, 2}));
      if (relu_) output.relu_();
    }
    return output.permute({0, 2, 3, 1}).contiguous();
  }

 private:
  // cuDNN's fused operator requires a multiple of 8 input channels. It has no TF32 parameter and
  // follows the process-wide setting.
  bool CanFuseRelu(const at::Tensor& input) const {
    return input.is_cuda() && relu_ && !options_.accumulate && options_.group_count == 1 &&
           input.size(3) % 8 == 0 &&
           (input.scalar_type() != at::kFloat ||
            !at::globalContext().allowTF32CuDNN(at::Float32Op::CONV));
  }

  at::Tensor weight_;
  at::Tensor bias_;
  bool relu_;
  ConvOptions options_;
};

std::unique_ptr<NhwcConv> MakeDirectConv(const ConvWeights& weights, ConvOptions options,
                                         Placement placement) {
#ifdef SLIDEAUG_ONEDNN
  if (placement.device.is_cpu()) return MakeOneDnnConv(weights, options, placement.dtype);
#endif
  return std::make_unique<TorchConv>(weights, options, placement);
}

// Convolves the border like ordinary pixels, so the result also has a border. A 2 x 2 kernel
// reduces the height and the width by one.
class DirectFeatureMapConv : public FeatureMapConv {
 public:
  DirectFeatureMapConv(const ConvWeights& weights, Placement placement)
      : conv_(MakeDirectConv(weights, {}, placement)),
        weight_shape_(weights.weight.sizes().vec()) {}

  at::Tensor operator()(const at::Tensor& maps, DeviceExecutor& executor) const override {
    if (!maps.is_cpu()) return (*conv_)(maps, {});
    return (*conv_)(
        maps, executor.AllocateScratchTensor(ConvOptions().ComputeOutputShape(maps, weight_shape_),
                                             maps.scalar_type()));
  }

 private:
  std::unique_ptr<NhwcConv> conv_;
  std::vector<int64_t> weight_shape_;
};

// After upsampling, three adjacent taps cover only two distinct pixels. The layer therefore equals
// four 2 x 2 convolutions at the input resolution, one per phase, with 4/9 of the multiplications.
ConvWeights SplitIntoPhases(const ConvWeights& conv) {
  // (phase, merged tap, original tap) along one axis.
  const at::Tensor tap_merging = at::tensor({1.F, 1.F, 0.F, 0.F, 0.F, 1.F,  //
                                             1.F, 0.F, 0.F, 0.F, 1.F, 1.F})
                                     .view({2, 2, 3});
  std::vector<at::Tensor> phase_weights(4);
  for (int phase = 0; phase < 4; ++phase) {
    phase_weights[phase] =
        tap_merging[phase / 2].matmul(conv.weight).matmul(tap_merging[phase % 2].t());
  }
  return {at::cat(phase_weights), conv.bias.repeat({4}), conv.relu};
}

// Upsampling followed by a convolution, as a polyphase decomposition.
class PolyphaseConv : public FeatureMapConv {
 public:
  PolyphaseConv(const ConvWeights& weights, Placement placement)
      : phase_conv_(SplitIntoPhases(weights), placement) {}

  at::Tensor operator()(const at::Tensor& maps, DeviceExecutor& executor) const override {
    return InterleavePhases(phase_conv_(maps, executor), executor);
  }

 private:
  DirectFeatureMapConv phase_conv_;
};

}  // namespace

std::vector<int64_t> ConvOptions::ComputeOutputShape(const at::Tensor& input,
                                                     at::IntArrayRef weight_shape) const {
  const auto get_output_size = [&](int axis) {
    return (input.size(axis) - 2 + weight_shape[2] % 2) / stride + 1;
  };
  return {input.size(0), get_output_size(1), get_output_size(2), weight_shape[0]};
}

at::Tensor NhwcConv::PrepareOutput(at::Tensor output, at::IntArrayRef shape, at::ScalarType dtype) {
  if (!output.defined()) return at::empty(shape, dtype);
  TORCH_CHECK(output.sizes() == shape,
              "layer shapes are incompatible: expected an output of shape ", shape, "; got ",
              output.sizes());
  return output;
}

std::unique_ptr<Dense> MakeDense(const at::Tensor& weight, Epilogue epilogue, Placement placement) {
#ifdef SLIDEAUG_ONEDNN
  if (placement.int8 && weight.size(1) % kInt8InputWidthMultiple == 0)
    return MakeInt8Dense(weight, epilogue);
  if (placement.device.is_cpu()) return MakeOneDnnDense(weight, epilogue, placement.dtype);
#endif
  return std::make_unique<TorchDense>(weight.to(placement.dtype).contiguous().to(placement.device),
                                      epilogue, /*trainable=*/false);
}

std::unique_ptr<Dense> MakeTrainableDense(const at::Tensor& weight, Epilogue epilogue) {
  return std::make_unique<TorchDense>(weight, epilogue, /*trainable=*/true);
}

std::unique_ptr<NhwcConv> MakeNhwcConv(const ConvWeights& weights, ConvOptions options,
                                       Placement placement) {
#ifdef SLIDEAUG_ONEDNN
  const at::IntArrayRef shape = weights.weight.sizes();
  if (placement.device.is_cpu() && placement.dtype == at::kFloat && shape[2] == 3 &&
      options.stride == 1 && options.group_count == 1 && shape[0] % kChannelMultiple == 0 &&
      shape[1] % kChannelMultiple == 0)
    return MakeWinogradNhwcConv(weights, options.accumulate);
#endif
  return MakeDirectConv(weights, options, placement);
}

std::unique_ptr<FeatureMapConv> MakeFeatureMapConv(const ConvWeights& weights, bool upsample,
                                                   Placement placement) {
#ifdef SLIDEAUG_ONEDNN
  if (placement.device.is_cpu() && placement.dtype == at::kFloat)
    return MakeWinogradFeatureMapConv(weights, upsample);
#endif
  if (upsample) return std::make_unique<PolyphaseConv>(weights, placement);
  return std::make_unique<DirectFeatureMapConv>(weights, placement);
}

bool IsConvFasterThanFp32(Placement placement) {
#ifdef SLIDEAUG_ONEDNN
  if (placement.device.is_cpu()) return CpuHasAmx();
#endif
  return placement.device.is_cuda();
}

}  // namespace slideaug
