#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/ops/row_block.h"

namespace slideaug {

class DeviceExecutor;

// What a fused pass needs to know about one request.
struct FusedRequest {
  float strength = 0;
  // See RowRandomInputs.
  uint64_t random_key = 0;
  uint64_t draw_key = 0;
  // The result of ComputeBagConstants. Empty if each row has its own draw.
  std::vector<float> bag_constants;

  bool has_draw_per_row() const { return bag_constants.empty(); }
};

// Computes the same result as an architecture's SamplingFunction, from the rows of a bag to their
// augmented values, without tensors in between. Both passes record the rows' faults, and write no
// row before their last allocation. Thread-safe.
class FusedDenoiser {
 public:
  virtual ~FusedDenoiser() = default;

  // Computes, on the host, the values that all rows of one draw share. Reads only the strength and
  // the keys of `request`. `view_code` is empty unless the architecture has ViewInputs.
  virtual std::vector<float> ComputeBagConstants(const FusedRequest& request,
                                                 std::span<const float> view_code) const = 0;

  // Runs on the calling thread. Requires a model that was loaded on the CPU. With a draw for each
  // row, `view_codes` has a code for each row.
  virtual void AugmentHostRows(const FusedRequest& request, const RowBlock& rows,
                               std::span<const float> view_codes) const = 0;

  // Enqueues work on the current stream, with scratch memory in proportion to the row count.
  // Requires one draw for the bag.
  virtual void AugmentDeviceRows(const FusedRequest& request, const RowBlock& rows,
                                 DeviceExecutor& executor) const = 0;
};

}  // namespace slideaug
