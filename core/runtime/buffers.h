#pragma once

#include <c10/core/Device.h>

#include "core/base/buffer.h"

namespace slideaug {

// Uninitialised host memory that `device` reads directly: pinned, from a pool, for a GPU.
// Thread-safe.
Buffer AllocateHostBuffer(size_t byte_count, c10::Device device);

}  // namespace slideaug
