#include "client/trainer/tiles/low_pass_filter.h"

#include <ATen/ops/fft_irfft2.h>
#include <ATen/ops/fft_rfft2.h>

#include "core/runtime/aten.h"

namespace slideaug::trainer {

std::vector<double> ComputeCutoffRadii(int tile_size) {
  std::vector<double> radii;
  for (int radius = 14; radius <= 154; radius += 14) radii.push_back(radius * tile_size / 224.0);
  return radii;
}

at::Tensor ApplyLowPassFilter(const at::Tensor& images, double cutoff_radius) {
  const int64_t height = images.size(2);
  const int64_t width = images.size(3);
  const at::Tensor row_indices = at::arange(height, images.options());
  const at::Tensor y_frequencies = row_indices.minimum(height - row_indices).unsqueeze(1);
  const at::Tensor x_frequencies = at::arange(width / 2 + 1, images.options());
  const at::Tensor passband_mask =
      y_frequencies.square() + x_frequencies.square() <= cutoff_radius * cutoff_radius;
  return at::fft_irfft2(at::fft_rfft2(images) * passband_mask, at::IntArrayRef{height, width})
      .clamp(0, 1);
}

}  // namespace slideaug::trainer
