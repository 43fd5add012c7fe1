#include "core/models/diffusion/row_batch.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "core/models/diffusion/denoiser_network.h"
#include "core/models/diffusion/plain_pass.h"

namespace slideaug {
namespace {

// Bounds the scratch memory of a fused pass on a device, to about 100 MB in half precision.
constexpr int64_t kMaxFusedValueCount = int64_t{1} << 25;
// The hidden layers make narrow rows cost as much scratch memory as rows of this width.
constexpr int64_t kMinFusedWidth = 1024;

bool IsCopied(const RowRequest& request) { return request.schedule.executed_step_count == 0; }

// Whether the rows are copied or fused. A GPU has no fused pass with a draw for each row, because
// drawing on the host takes longer than its plain operations.
bool HasSinglePass(const DenoiserNetwork& network, const RowRequest& request, bool is_on_device) {
  return IsCopied(request) || (network.fused_denoiser() != nullptr &&
                               !(is_on_device && request.condition_sampler.has_draw_per_row()));
}

// The rows of one pass.
int64_t GetMaxRowCount(const DenoiserNetwork& network, std::span<const RowSegment> segments,
                       bool is_on_device) {
  if (std::ranges::all_of(segments, [&](const RowSegment& segment) {
        return HasSinglePass(network, segment.request(), is_on_device);
      }))
    return std::max<int64_t>(1, kMaxFusedValueCount / std::max(kMinFusedWidth, network.width()));
  // The rows are divided among the sampling functions.
  std::set<int> function_indices;
  for (const RowSegment& segment : segments) {
    for (const int32_t condition : segment.request().condition_sampler.ListConditions())
      function_indices.insert(network.GetFunctionIndex(condition));
  }
  return network.GetMaxBatchRowCount() * std::ssize(function_indices);
}

// Returns a range of the segments' concatenated rows.
std::vector<RowSegment> SliceSegments(std::span<const RowSegment> segments, int64_t offset,
                                      int64_t row_count) {
  std::vector<RowSegment> slices;
  for (const auto& [task, rows] : segments) {
    const int64_t count = std::min(rows.row_count - offset, row_count);
    if (count > 0) {
      slices.push_back({task, rows.Slice(offset, count)});
      row_count -= count;
    }
    offset = std::max<int64_t>(0, offset - rows.row_count);
  }
  return slices;
}

// Calls `run_pass` on ranges that cover the segments, and again on smaller ones if it runs out of
// memory. It must therefore write no row of a task before its last allocation.
void ForEachRange(const DenoiserNetwork& network, std::span<const RowSegment> segments,
                  bool is_on_device, DeviceExecutor& executor,
                  absl::FunctionRef<void(std::span<const RowSegment>)> run_pass) {
  const int64_t row_count = CountRows(segments);
  const int64_t max_row_count = GetMaxRowCount(network, segments, is_on_device);
  for (int64_t first_row = 0; first_row < row_count; first_row += max_row_count) {
    executor.RunWithOomRetry(&network, std::min(max_row_count, row_count - first_row),
                             /*item_cost=*/1, [&](int64_t offset, int64_t count) {
                               run_pass(SliceSegments(segments, first_row + offset, count));
                             });
  }
}

// Runs a segment for which HasSinglePass holds.
void RunSinglePass(const DenoiserNetwork& network, const RowSegment& segment,
                   DeviceExecutor& executor) {
  const RowRequest& request = segment.request();
  if (IsCopied(request)) return CopyRows(segment.rows);
  const FusedDenoiser& denoiser = *network.fused_denoiser();
  if (segment.rows.device) return denoiser.AugmentDeviceRows(request.fused, segment.rows, executor);
  std::vector<float> view_codes;
  if (request.fused.has_draw_per_row())
    view_codes = request.condition_sampler.DrawViewCodes(segment.rows);
  denoiser.AugmentHostRows(request.fused, segment.rows, view_codes);
}

// Augments the segments in the memory that holds them.
void AugmentSegments(const DenoiserNetwork& network, std::span<const RowSegment> segments,
                     DeviceExecutor& executor) {
  const bool is_on_device = segments[0].rows.device.has_value();
  if (!HasSinglePass(network, segments[0].request(), is_on_device)) {
    ForEachRange(network, segments, is_on_device, executor, [&](std::span<const RowSegment> range) {
      RunPlainPass(network, range, executor);
    });
    return;
  }
  for (const RowSegment& segment : segments) {
    ForEachRange(
        network, std::span(&segment, 1), is_on_device, executor,
        [&](std::span<const RowSegment> range) { RunSinglePass(network, range[0], executor); });
  }
}

// Runs `augment` on the segments of host tasks, and sets the tasks' statuses.
void RunHostTasks(std::span<RowTask* const> tasks,
                  absl::FunctionRef<void(std::span<RowSegment>)> augment) {
  std::vector<RowSegment> segments;
  for (RowTask* task : tasks) segments.push_back({task, task->GetRows()});
  std::vector<RowFaults> faults(CountRows(segments));
  RowFaults* next_faults = faults.data();
  for (auto& [task, rows] : segments)
    rows.faults = std::exchange(next_faults, next_faults + rows.row_count);
  augment(segments);
  for (const auto& [task, rows] : segments)
    task->result.status.Update(task->CheckFaults(rows.faults));
}

void AugmentDeviceTask(const DenoiserNetwork& network, RowTask& task, DeviceExecutor& executor) {
  RowSegment segment{&task, task.GetRows()};
  const int64_t sample_bytes = task.sampled_rows.count * network.width() * int64_t{sizeof(float)};
  const int64_t report_bytes = sample_bytes + task.row_count() * int64_t{sizeof(RowFaults)};
  at::Tensor report;
  executor.RunWithOomRetry(&network, 1, 1, [&](int64_t /*offset*/, int64_t /*count*/) {
    task.report = executor.AllocateStagingTensor({report_bytes}, at::kByte);
    report = at::empty({report_bytes}, at::TensorOptions(at::kByte).device(executor.device()));
  });
  segment.rows.device = executor.device();
  segment.rows.faults = reinterpret_cast<RowFaults*>(report.data_ptr<uint8_t>() + sample_bytes);
  PrepareReport(segment.rows, task.sampled_rows, static_cast<float*>(report.data_ptr()));
  AugmentSegments(network, std::span(&segment, 1), executor);
  task.report.copy_(report, /*non_blocking=*/true);
}

at::Tensor WrapHostBytes(const std::byte* data, int64_t byte_count) {
  return at::from_blob(const_cast<std::byte*>(data), {byte_count}, at::kByte);
}

void RunStagedPass(const DenoiserNetwork& network, std::span<const RowSegment> host_segments,
                   DeviceExecutor& executor) {
  const int64_t row_count = CountRows(host_segments);
  const at::TensorOptions options = at::TensorOptions(at::kByte).device(executor.device());
  const at::Tensor rows = at::empty({row_count * host_segments[0].rows.GetRowBytes()}, options);
  const at::Tensor faults = at::zeros({row_count, sizeof(RowFaults)}, options);
  const at::Tensor host_faults = executor.AllocateStagingTensor(faults.sizes(), at::kByte);

  std::vector<at::Tensor> parts;
  std::vector<RowSegment> fused_segments;
  std::vector<RowSegment> plain_segments;
  int64_t position = 0;
  for (RowSegment segment : host_segments) {
    RowBlock& block = segment.rows;
    parts.push_back(rows.narrow(0, position * block.GetRowBytes(), block.GetByteCount()));
    parts.back().copy_(WrapHostBytes(block.input, block.GetByteCount()), /*non_blocking=*/true);
    block.input = block.output = static_cast<std::byte*>(parts.back().data_ptr());
    block.faults = static_cast<RowFaults*>(faults.data_ptr()) + position;
    block.device = executor.device();
    position += block.row_count;
    (HasSinglePass(network, segment.request(), true) ? fused_segments : plain_segments)
        .push_back(segment);
  }

  const auto continues_bag = [](const RowSegment& previous, const RowSegment& next) {
    return previous.task->request == next.task->request && previous.rows.indices.empty() &&
           next.rows.indices.empty() &&
           previous.rows.first_index + previous.rows.row_count == next.rows.first_index;
  };
  for (const RowSegment& segment : JoinSegments(fused_segments, continues_bag))
    RunSinglePass(network, segment, executor);
  if (!plain_segments.empty()) RunPlainPass(network, plain_segments, executor);

  for (const auto& [segment, part] : std::views::zip(host_segments, parts))
    WrapHostBytes(segment.rows.output, part.numel()).copy_(part, /*non_blocking=*/true);
  host_faults.copy_(faults, /*non_blocking=*/true);
  executor.SynchronizeStream();
  const auto* next_faults = static_cast<const RowFaults*>(host_faults.const_data_ptr());
  for (const auto& [task, block] : host_segments) {
    std::copy_n(next_faults, block.row_count, block.faults);
    next_faults += block.row_count;
  }
}

}  // namespace

void AugmentRows(const DenoiserNetwork& network, std::span<RowTask* const> tasks,
                 DeviceExecutor& executor) {
  if (tasks[0]->is_on_device()) {
    for (RowTask* task : tasks) AugmentDeviceTask(network, *task, executor);
  } else if (executor.device().is_cpu() || IsCopied(*tasks[0]->request)) {
    RunHostTasks(tasks, [&](std::span<RowSegment> segments) {
      AugmentSegments(network, segments, executor);
    });
  } else {
    AugmentStagedRows(network, tasks, executor);
  }
}

void AugmentStagedRows(const DenoiserNetwork& network, std::span<RowTask* const> tasks,
                       DeviceExecutor& executor) {
  RunHostTasks(tasks, [&](std::span<RowSegment> segments) {
    // The scheduler interleaves the chunks of different requests, which a fused pass cannot join.
    std::ranges::stable_sort(segments, {},
                             [](const RowSegment& segment) { return &segment.request(); });
    ForEachRange(
        network, segments, /*is_on_device=*/true, executor,
        [&](std::span<const RowSegment> range) { RunStagedPass(network, range, executor); });
  });
}

}  // namespace slideaug
