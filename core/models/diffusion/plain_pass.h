#pragma once

#include <span>

#include "core/models/diffusion/row_segment.h"

namespace slideaug {

// Augments the segments together with the network's sampling functions, and records their faults.
// They share a schedule that executes at least one step, and are all in the same kind of memory. No
// row is written before the last allocation.
void RunPlainPass(const DenoiserNetwork& network, std::span<const RowSegment> segments,
                  DeviceExecutor& executor);

}  // namespace slideaug
