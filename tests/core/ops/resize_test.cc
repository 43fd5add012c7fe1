#include "core/ops/resize.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>

#include <random>

#include "core/runtime/aten.h"
#include "core/runtime/device.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

class ResizePixelsTest : public testing::TestWithParam<const char*> {};

// An encoder resizes host tiles with LibTorch and device tiles with ResizePixels.
TEST_P(ResizePixelsTest, EqualsLibTorchOnRandomSizes) {
  const absl::StatusOr<c10::Device> device = ResolveDevice(GetParam());
  if (!device.ok()) GTEST_SKIP() << device.status().message();
  const at::Generator pixel_generator = at::detail::createCPUGenerator(0);
  std::mt19937 generator(0);
  std::uniform_int_distribution draw_side(8, 300);
  for (int trial = 0; trial < 40; ++trial) {
    const int height = trial < 2 ? 256 : draw_side(generator);
    const int width = trial < 2 ? 256 : draw_side(generator);
    const int side = trial < 2 ? 224 : draw_side(generator);
    const bool is_bicubic = trial % 2 == 0;
    const at::Tensor pixels = at::randint(256, {1, height, width, 3}, pixel_generator, at::kByte);
    const at::Tensor nchw_pixels = pixels.permute({0, 3, 1, 2});
    const at::Tensor expected = is_bicubic
                                    ? at::_upsample_bicubic2d_aa(nchw_pixels, {side, side}, false)
                                    : at::_upsample_bilinear2d_aa(nchw_pixels, {side, side}, false);
    const at::Tensor actual =
        ResizePixels(pixels.to(*device), {side, side},
                     is_bicubic ? ResizeFilter::kBicubic : ResizeFilter::kBilinear,
                     ResizeReference::kLibTorchCpu);
    EXPECT_TRUE(actual.cpu().equal(expected.permute({0, 2, 3, 1})))
        << width << " x " << height << " to " << side;
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, ResizePixelsTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace slideaug
