#include "tests/support/small_resnet.h"

#include <ATen/CPUGeneratorImpl.h>

#include "core/io/weights/model_file.h"
#include "core/runtime/aten.h"
#include "core/runtime/tensors.h"
#include "tests/support/fixtures.h"

namespace slideaug {

Path WriteSmallResNet() {
  const at::Generator generator = at::detail::createCPUGenerator(0);
  TensorMap weights;
  const auto add_conv_layer = [&](const std::string& conv_name, const std::string& norm_name,
                                  int64_t output_channel_count, int64_t input_channel_count,
                                  int64_t kernel_size) {
    weights[conv_name + ".weight"] =
        at::randn({output_channel_count, input_channel_count, kernel_size, kernel_size},
                  generator) /
        std::sqrt(input_channel_count * kernel_size * kernel_size);
    for (const char* suffix : {".weight", ".running_var"})
      weights[norm_name + suffix] = at::rand({output_channel_count}, generator) + 0.5;
    for (const char* suffix : {".bias", ".running_mean"})
      weights[norm_name + suffix] = at::randn({output_channel_count}, generator) / 10;
  };
  add_conv_layer("conv1", "bn1", 16, 3, 7);
  add_conv_layer("layer1.0.conv1", "layer1.0.bn1", 16, 16, 3);
  add_conv_layer("layer1.0.conv2", "layer1.0.bn2", 16, 16, 3);
  add_conv_layer("layer2.0.conv1", "layer2.0.bn1", 32, 16, 3);
  add_conv_layer("layer2.0.conv2", "layer2.0.bn2", 32, 32, 3);
  add_conv_layer("layer2.0.downsample.0", "layer2.0.downsample.1", 32, 16, 1);
  Path path = CreateTempDirectory() / "small.safetensors";
  RequireOk(WriteModelFile({.tensors = ToArrays(weights)}, path));
  return path;
}

}  // namespace slideaug
