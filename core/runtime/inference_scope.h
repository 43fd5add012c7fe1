#pragma once

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "core/runtime/device.h"

namespace slideaug {

// Gives the calling thread the settings under which models run, and restores the previous ones on
// destruction: inference mode, exact float32 products, no autocast and no dispatch modes,
// `thread_count` threads, and `device` as the current device. The current stream is unchanged.
class InferenceScope {
 public:
  InferenceScope(c10::Device device, int thread_count) : parallelism_(thread_count) {
    if (!device.is_cpu()) device_guard_.reset_device(device);
  }

 private:
  // Precedes `inference_mode_`, which modifies the key sets further.
  c10::impl::ForceDispatchKeyGuard dispatch_guard_{c10::default_included_set,
                                                   c10::default_excluded_set};
  c10::InferenceMode inference_mode_;
  at::NoTF32Guard no_tf32_guard_;
  ScopedParallelism parallelism_;
  c10::OptionalDeviceGuard device_guard_;
};

}  // namespace slideaug
