#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "core/models/diffusion/row_request.h"
#include "core/models/model.h"

namespace slideaug {

class DenoiserNetwork;

// One chunk of a bag.
struct RowTask final : Task {
  bool NeedsPreprocessing() const override { return false; }
  bool CanBatchWith(const Task& other_task) const override;

  // For a chunk in device memory, reports its faults and the result of the distribution check.
  absl::Status Postprocess() override;

  int64_t row_count() const { return result.item_count; }
  bool is_on_device() const { return chunk.input.is_on_device(); }

  // Describes the chunk. The result's `faults` and `device` are unset.
  RowBlock GetRows() const;

  // An error that names the first row with a fault. `faults` is in host memory.
  absl::Status CheckFaults(const RowFaults* faults) const;

  std::shared_ptr<const RowRequest> request;
  RowChunk chunk;

  // For a chunk in device memory: the rows for the distribution check, and the bytes that the
  // device sends to the host. They hold those rows as float32, and then the faults of all rows.
  RowSelection sampled_rows;
  at::Tensor report;
  // Keeps the tensors that the device reads alive until the task is destroyed.
  std::vector<std::shared_ptr<const void>> resources;
};

// `request` has the network's width, unless it has no rows. `network` and `distribution` must
// outlive the result and its tasks.
absl::StatusOr<std::unique_ptr<TaskFactory>> CreateRowTaskFactory(
    const DenoiserNetwork& network, const ModelInfo& model, const FeatureDistribution& distribution,
    const BagRequest& request, uint64_t random_key);

}  // namespace slideaug
