#pragma once

#include <c10/core/Device.h>

#include <cstdint>

// Settings that apply to the whole process. Only a program that owns its process calls these; the
// engine never does, so it can be embedded in a trainer.

namespace slideaug {

// Call first in main(), before any other thread starts. Disables TF32 convolutions, so that fp32
// means fp32 in exported programs and in training, enables AOTInductor's input checks, and
// silences LibTorch's warnings, which name neither an input nor a remedy.
void ConfigureLibTorchForProcess();

// Lets float32 convolutions on a GPU use TF32.
void EnableTf32Convolutions();

// Makes tensor allocations on a GPU fail above `byte_count` in total. No effect on the CPU.
void LimitDeviceMemory(c10::Device device, int64_t byte_count);

}  // namespace slideaug
