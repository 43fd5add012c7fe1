#include "core/ops/feature_maps.h"

#include "core/ops/kernels/launch.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

int GetPacketsPerPixel(const at::Tensor& maps) {
  return static_cast<int>(maps.size(3) * maps.element_size() / kPacketBytes);
}

template <typename T>
FeatureMapView<T> MakeView(const at::Tensor& maps) {
  return {static_cast<Packet<T>*>(maps.data_ptr()), static_cast<int>(maps.size(1) - 2),
          static_cast<int>(maps.size(2) - 2), GetPacketsPerPixel(maps)};
}

// Calls `function` with a view whose element type is the dtype of `maps`.
template <typename Function>
void DispatchFloatType(const at::Tensor& maps, const Function& function) {
  switch (maps.scalar_type()) {
    case at::kHalf: return function(MakeView<at::Half>(maps));
    case at::kBFloat16: return function(MakeView<at::BFloat16>(maps));
    default: return function(MakeView<float>(maps));
  }
}

void FillBorder(const at::Tensor& maps, int inset) {
  const FeatureMapView<uint32_t> view = MakeView<uint32_t>(maps);
  TORCH_CHECK(view.height > inset && view.width > inset,
              "the image is too small for this network: feature map sides must be at least ",
              inset + 1, "; got ", view.width, " x ", view.height);
  LaunchKernel(maps.device(), maps.size(0), int64_t{2} * (view.width + 2 + view.height),
               view.packets_per_pixel, BorderKernel{view, inset});
}

}  // namespace

at::Tensor ConvertPixelsToFeatureMaps(const at::Tensor& pixels, int unshuffle_factor,
                                      at::ScalarType dtype, DeviceExecutor& executor) {
  const auto get_padded_size = [&](int axis) {
    return (pixels.size(axis) + unshuffle_factor - 1) / unshuffle_factor + 2;
  };
  at::Tensor maps = executor.AllocateScratchTensor(
      {pixels.size(0), get_padded_size(1), get_padded_size(2), kChannelMultiple * unshuffle_factor},
      dtype);
  DispatchFloatType(maps, [&]<typename T>(FeatureMapView<T> output) {
    LaunchKernel(maps.device(), maps.size(0) * output.height, output.width,
                 output.packets_per_pixel,
                 FromPixelsKernel<T>{pixels.data_ptr<uint8_t>(), output, pixels.size(1),
                                     pixels.size(2), unshuffle_factor - 1});
  });
  return maps;
}

PixelBatch ConvertFeatureMapsToPixels(const at::Tensor& maps, int unshuffle_factor,
                                      ImageSize size) {
  const at::Tensor pixels =
      at::empty({maps.size(0), size.height, size.width, 3}, maps.options().dtype(at::kByte));
  const at::Tensor non_finite_mask = at::zeros({maps.size(0)}, pixels.options());
  DispatchFloatType(maps, [&]<typename T>(FeatureMapView<T> input) {
    const ImageSize decoded_size = {input.width * unshuffle_factor,
                                    input.height * unshuffle_factor};
    TORCH_CHECK(decoded_size.height >= size.height && decoded_size.width >= size.width,
                "the decoder output must be at least ", size.width, " x ", size.height, "; got ",
                decoded_size.width, " x ", decoded_size.height);
    LaunchKernel(
        maps.device(), maps.size(0), size.height, size.width,
        ToPixelsKernel<T>{input, pixels.data_ptr<uint8_t>(), non_finite_mask.data_ptr<uint8_t>(),
                          size.height, size.width, unshuffle_factor - 1});
  });
  return {pixels, non_finite_mask};
}

void ReflectBorder(const at::Tensor& maps) { FillBorder(maps, /*inset=*/1); }
void ReplicateBorder(const at::Tensor& maps) { FillBorder(maps, /*inset=*/0); }

at::Tensor ApplyMaxPooling(const at::Tensor& maps, DeviceExecutor& executor) {
  const int64_t height = (maps.size(1) - 1) / 2;
  const int64_t width = (maps.size(2) - 1) / 2;
  at::Tensor output = executor.AllocateScratchTensor(
      {maps.size(0), height + 2, width + 2, maps.size(3)}, maps.scalar_type());
  const auto launch_pooling = [&]<typename T>(FeatureMapView<T> input) {
    LaunchKernel(maps.device(), maps.size(0) * height, width, input.packets_per_pixel,
                 MaxPoolKernel<T>{input, MakeView<T>(output)});
  };
  maps.element_size() == 2 ? launch_pooling(MakeView<int16_t>(maps))
                           : launch_pooling(MakeView<int32_t>(maps));
  return output;
}

at::Tensor InterleavePhases(const at::Tensor& phases, DeviceExecutor& executor) {
  at::Tensor output = executor.AllocateScratchTensor(
      {phases.size(0), 2 * phases.size(1), 2 * phases.size(2), phases.size(3) / 4},
      phases.scalar_type());
  const int packets_per_pair = GetPacketsPerPixel(phases) / 2;
  LaunchKernel(output.device(), output.size(0) * output.size(1), phases.size(2), packets_per_pair,
               InterleaveKernel{MakeView<uint32_t>(phases).data, MakeView<uint32_t>(output).data,
                                phases.size(2), packets_per_pair});
  return output;
}

ChannelMoments ComputeChannelMoments(const at::Tensor& maps) {
  at::Tensor partial_sums;
  DispatchFloatType(maps, [&]<typename T>(FeatureMapView<T> input) {
    const int64_t segment_count = (input.width - 1) / RowMomentsKernel<T>::kSegmentWidth + 1;
    partial_sums = at::empty({maps.size(0), input.height * segment_count, 2, maps.size(3)},
                             maps.options().dtype(at::kFloat));
    LaunchKernel(maps.device(), maps.size(0) * input.height, segment_count, input.packets_per_pixel,
                 RowMomentsKernel<T>{input, partial_sums.data_ptr<float>(), segment_count});
  });
  const auto pixel_count = static_cast<double>((maps.size(1) - 2) * (maps.size(2) - 2));
  // The moments are relative to the first pixel of each image.
  const at::Tensor moments =
      partial_sums.mean(1) * (static_cast<double>(partial_sums.size(1)) / pixel_count);
  const at::Tensor mean_delta = moments.select(1, 0);
  const at::Tensor variance = at::addcmul(moments.select(1, 1), mean_delta, mean_delta, -1)
                                  .clamp_min_(0)
                                  .mul_(pixel_count / (pixel_count - 1));
  return {mean_delta + maps.select(1, 1).select(1, 1), variance};
}

void ApplyChannelAffine(const at::Tensor& maps, const at::Tensor& scale, const at::Tensor& shift) {
  DispatchFloatType(maps, [&]<typename T>(FeatureMapView<T> view) {
    LaunchKernel(maps.device(), maps.size(0), maps.size(1) * maps.size(2), view.packets_per_pixel,
                 AffineKernel<T>{view, scale.data_ptr<float>(), shift.data_ptr<float>()});
  });
}

}  // namespace slideaug
