#include "core/models/diffusion/row_task.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/base/status.h"
#include "core/models/diffusion/denoiser_network.h"

namespace slideaug {
namespace {

absl::Status ValidateBuffers(const RowChunk& chunk, DType dtype, c10::Device device) {
  const auto& [input, output, row_indices] = chunk;
  if (output.byte_count() != input.byte_count()) {
    return MakeInvalidArgumentError("output buffer must have the size of the input (",
                                    input.byte_count(), " bytes); got ", output.byte_count());
  }
  if (input.is_on_device() != output.is_on_device())
    return MakeInvalidArgumentError("input and output must both be in host or in device memory");
  const auto input_address = std::bit_cast<uintptr_t>(input.GetBytes().data());
  const auto output_address = std::bit_cast<uintptr_t>(output.GetBytes().data());
  const uintptr_t distance =
      std::max(input_address, output_address) - std::min(input_address, output_address);
  if (distance != 0 && std::cmp_less(distance, input.byte_count()))
    return MakeInvalidArgumentError("output must be the input buffer or must not overlap it");
  if (!input.is_on_device()) return absl::OkStatus();

  // Either mistake would leave the GPU unusable until the process exits.
  if ((input_address | output_address) % Info(dtype).size != 0) {
    return MakeInvalidArgumentError(
        "buffers in device memory must be aligned to the element size (", Info(dtype).size,
        " bytes)");
  }
  for (const Buffer* buffer : {&input, &output}) {
    if (device.is_cuda() && device.has_index() && buffer->device_index() != device.index()) {
      return MakeInvalidArgumentError("buffers must be on the model's device, ", device.str(),
                                      "; got cuda:", buffer->device_index());
    }
  }
  return absl::OkStatus();
}

class RowTaskFactory final : public TaskFactory {
 public:
  RowTaskFactory(const DenoiserNetwork& network, std::shared_ptr<const RowRequest> request,
                 int64_t first_row, int64_t row_count)
      : network_(network),
        request_(std::move(request)),
        next_row_(first_row),
        remaining_row_count_(row_count) {}

  absl::StatusOr<std::unique_ptr<Task>> CreateTask(Chunk chunk) override {
    auto task = std::make_unique<RowTask>();
    ABSL_ASSIGN_OR_RETURN(task->chunk, GetChunkAs<RowChunk>(std::move(chunk)));
    ABSL_ASSIGN_OR_RETURN(const int64_t row_count, CountRows(task->chunk));
    ABSL_RETURN_IF_ERROR(
        ValidateBuffers(task->chunk, request_->dtype, network_.placement().device));
    task->request = request_;
    task->result = {.first_index = static_cast<uint64_t>(next_row_),
                    .item_count = row_count,
                    .rows = task->chunk.output};
    const RowBlock rows = task->GetRows();
    task->batch_fraction =
        static_cast<double>(row_count) / static_cast<double>(network_.GetMaxBatchRowCount());
    if (request_->sample)
      task->sampled_rows = request_->sample->SelectRows(remaining_row_count_, row_count);
    if (task->is_on_device()) {
      // The rows themselves are in the caller's memory.
      task->byte_count = task->sampled_rows.count * rows.width * int64_t{sizeof(float)} +
                         row_count * int64_t{sizeof(RowFaults)};
    } else {
      task->byte_count = rows.GetByteCount() * (rows.input == rows.output ? 1 : 2);
      if (request_->sample) request_->sample->AddChunk(rows, task->sampled_rows);
    }
    next_row_ += row_count;
    remaining_row_count_ -= row_count;
    return task;
  }

  absl::Status CheckInputComplete() const override {
    if (remaining_row_count_ > 0) {
      return MakeInvalidArgumentError("the input ended with ", remaining_row_count_,
                                      " fewer rows than the header's `rows`");
    }
    return request_->sample ? request_->sample->GetStatus() : absl::OkStatus();
  }

  void FillSessionInfo(SessionInfo& info) const override {
    info.bag_view = request_->condition_sampler.GetBagView();
  }

 private:
  absl::StatusOr<int64_t> CountRows(const RowChunk& chunk) const {
    const int64_t byte_count = chunk.input.byte_count();
    const int64_t row_bytes = request_->width * Info(request_->dtype).size;
    // A kernel's grid has at most INT32_MAX elements.
    const int64_t max_bytes = chunk.input.is_on_device() ? INT32_MAX * row_bytes : kMaxChunkBytes;
    if (byte_count == 0 || byte_count % row_bytes != 0 || byte_count > max_bytes) {
      return MakeInvalidArgumentError("chunk size must be a positive multiple of the row size (",
                                      row_bytes, " bytes) and at most ", max_bytes, " bytes; got ",
                                      byte_count);
    }
    const int64_t row_count = byte_count / row_bytes;
    if (!chunk.row_indices.empty() && std::ssize(chunk.row_indices) != row_count) {
      return MakeInvalidArgumentError("row_indices must be empty or have ", row_count,
                                      " elements; got ", chunk.row_indices.size());
    }
    if (row_count > remaining_row_count_) {
      return MakeInvalidArgumentError("the input has ", row_count - remaining_row_count_,
                                      " more rows than the header's `rows`");
    }
    return row_count;
  }

  const DenoiserNetwork& network_;
  const std::shared_ptr<const RowRequest> request_;
  int64_t next_row_;
  int64_t remaining_row_count_;
};

}  // namespace

bool RowTask::CanBatchWith(const Task& other_task) const {
  const auto& other = static_cast<const RowTask&>(other_task);
  return request->schedule == other.request->schedule && request->dtype == other.request->dtype &&
         is_on_device() == other.is_on_device();
}

absl::Status RowTask::Postprocess() {
  if (!report.defined()) return absl::OkStatus();
  const RowBlock sample{.input = static_cast<const std::byte*>(report.const_data_ptr()),
                        .width = request->width,
                        .row_count = sampled_rows.count};
  ABSL_RETURN_IF_ERROR(
      CheckFaults(reinterpret_cast<const RowFaults*>(sample.input + sample.GetByteCount())));
  if (sample.row_count == 0) return absl::OkStatus();
  request->sample->AddChunk(sample, {.count = sample.row_count});
  return request->sample->GetStatus();
}

RowBlock RowTask::GetRows() const {
  return {.input = chunk.input.GetBytes().data(),
          .output = chunk.output.GetBytes().data(),
          .dtype = request->dtype,
          .width = request->width,
          .row_count = row_count(),
          .first_index = static_cast<int64_t>(result.first_index),
          .indices = chunk.row_indices};
}

absl::Status RowTask::CheckFaults(const RowFaults* faults) const {
  // A search for one byte value is vectorised.
  const std::string_view bytes(reinterpret_cast<const char*>(faults),
                               row_count() * sizeof(RowFaults));
  const size_t position = bytes.find('\1');
  if (position == std::string_view::npos) return absl::OkStatus();
  const auto offset = static_cast<int64_t>(position / sizeof(RowFaults));
  const int64_t row_index = GetRows().GetRowIndex(offset);
  if (faults[offset].input != 0)
    return MakeInvalidArgumentError("row ", row_index, " holds NaN or infinity");
  return absl::OutOfRangeError(absl::StrCat(
      "row ", row_index,
      " overflowed; check that the bag is from the encoder that the model was trained on"));
}

absl::StatusOr<std::unique_ptr<TaskFactory>> CreateRowTaskFactory(
    const DenoiserNetwork& network, const ModelInfo& model, const FeatureDistribution& distribution,
    const BagRequest& request, uint64_t random_key) {
  const BagOptions& options = request.options;
  ABSL_ASSIGN_OR_RETURN(
      const Schedule schedule,
      Schedule::Create(options.strength.value_or(model.default_strength), options.steps));
  ABSL_ASSIGN_OR_RETURN(ConditionSampler sampler,
                        ConditionSampler::Create(options, model, network, random_key));
  auto shared = std::make_shared<RowRequest>(schedule, request.dtype, network.width(), random_key,
                                             std::move(sampler));
  // At strength 0 the model is not used.
  if (schedule.executed_step_count > 0 && !options.skip_distribution_check)
    shared->sample = std::make_unique<BagSample>(distribution, request.rows);
  if (schedule.executed_step_count > 0 && network.fused_denoiser() != nullptr) {
    FusedRequest& fused = shared->fused;
    fused = {schedule.GetStrength(), random_key, shared->condition_sampler.draw_key()};
    if (!options.view_per_row) {
      fused.bag_constants = network.fused_denoiser()->ComputeBagConstants(
          fused, shared->condition_sampler.DrawViewCodes({.row_count = 1}));
    }
  }
  return std::make_unique<RowTaskFactory>(network, std::move(shared), request.first_row,
                                          request.rows);
}

}  // namespace slideaug
