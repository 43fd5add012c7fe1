#include "core/models/diffusion/plain_pass.h"

#include <algorithm>
#include <map>
#include <vector>

#include "core/models/diffusion/denoiser_network.h"

namespace slideaug {
namespace {

// The random inputs of one row, as the host draws them.
struct RowDraw {
  const RowRequest* request;
  int64_t position;  // Among the rows of all segments.
  int64_t row_index;
  int32_t condition;
  const float* view_code;
};

class PlainPass {
 public:
  PlainPass(const DenoiserNetwork& network, std::span<const RowSegment> segments,
            DeviceExecutor& executor)
      : network_(network), segments_(segments), executor_(executor) {}

  void Run() {
    const std::vector<RowSegment> parts =
        JoinSegments(segments_, [](const RowSegment&, const RowSegment&) { return true; });
    const auto for_each_part = [&](const at::Tensor& matrix, const auto& function) {
      int64_t position = 0;
      for (const RowSegment& part : parts) {
        function(part.rows, matrix.narrow(0, position, part.rows.row_count));
        position += part.rows.row_count;
      }
    };
    const Standardization& standardization = network_.standardization();
    const int64_t row_count = CountRows(segments_);
    const at::Tensor rows = at::empty({network_.GetPaddedRowCount(row_count), network_.width()},
                                      standardization.mean.options());
    for_each_part(rows, [&](const RowBlock& block, const at::Tensor& part) {
      StandardizeRows(block, standardization, part);
    });
    rows.slice(0, row_count).zero_();

    const at::Tensor residuals =
        HasOneDeviceDraw() ? ComputeResidualsOfOneDraw(rows) : ComputeResidualsOfRowDraws(rows);
    for_each_part(residuals.contiguous(), [&](const RowBlock& block, const at::Tensor& part) {
      AddResiduals(block, standardization, part);
    });
  }

 private:
  bool HasOneDeviceDraw() const {
    const auto& [task, rows] = segments_[0];
    return segments_.size() == 1 && rows.device && rows.indices.empty() &&
           !task->request->condition_sampler.has_draw_per_row();
  }

  at::Tensor RunFunction(int function_index, const at::Tensor& rows,
                         const RowRandomInputs& random_inputs) const {
    const DenoiserNetwork::SharedFunction function =
        network_.GetFunction(segments_[0].request().schedule, function_index, executor_);
    // Another thread may evict the function while this stream still reads its tensors.
    segments_[0].task->resources.push_back(function);
    return DenoiserNetwork::ComputeResidual(*function, rows, random_inputs, executor_);
  }

  // `values` holds the counters, the draw counters and the conditions.
  static RowRandomInputs SplitRandomInputs(const at::Tensor& values, at::Tensor view_codes) {
    const int64_t row_count = values.numel() / 5;
    const std::vector<at::Tensor> parts = values.split(2 * row_count);
    return {.counters = parts[0].view({row_count, 2}),
            .conditions = parts[2],
            .draw_counters = parts[1].view({row_count, 2}),
            .view_codes = std::move(view_codes)};
  }

  // The device computes the random inputs, so the host does no work for each row.
  at::Tensor ComputeResidualsOfOneDraw(const at::Tensor& rows) const {
    const RowRequest& request = segments_[0].request();
    const ConditionSampler& sampler = request.condition_sampler;
    const int32_t condition = sampler.DrawCondition(0);
    const at::Tensor values = at::empty({5 * rows.size(0)}, rows.options().dtype(at::kLong));
    LaunchRowKernel(rows.device(), {.output = values.data_ptr<int64_t>(),
                                    .row_count = rows.size(0),
                                    .random_key = static_cast<int64_t>(request.random_key),
                                    .draw_key = static_cast<int64_t>(sampler.draw_key()),
                                    .first_index = segments_[0].rows.first_index,
                                    .condition = condition});
    at::Tensor view_codes;
    if (const std::vector<float> code = sampler.DrawViewCodes(segments_[0].rows); !code.empty()) {
      const at::Tensor staged = executor_.AllocateStagingTensor({1, std::ssize(code)}, at::kFloat);
      std::ranges::copy(code, staged.data_ptr<float>());
      view_codes = executor_.CopyToDevice(staged).repeat({rows.size(0), 1});
    }
    return RunFunction(network_.GetFunctionIndex(condition), rows,
                       SplitRandomInputs(values, view_codes));
  }

  at::Tensor ComputeResidualsOfRowDraws(const at::Tensor& rows) const {
    std::map<int, std::vector<RowDraw>> draws_by_function;
    std::vector<std::vector<float>> view_codes;
    int64_t position = 0;
    for (const auto& [task, block] : segments_) {
      const ConditionSampler& sampler = task->request->condition_sampler;
      const float* code = view_codes.emplace_back(sampler.DrawViewCodes(block)).data();
      int32_t condition = sampler.DrawCondition(0);
      for (int64_t offset = 0; offset < block.row_count; ++offset) {
        const int64_t row_index = block.GetRowIndex(offset);
        if (sampler.has_draw_per_row()) condition = sampler.DrawCondition(row_index);
        draws_by_function[network_.GetFunctionIndex(condition)].push_back(
            {task->request.get(), position++, row_index, condition, code});
        if (sampler.has_draw_per_row()) code += network_.GetViewCodeWidth();
      }
    }
    if (draws_by_function.size() == 1) {
      const auto& [function_index, draws] = *draws_by_function.begin();
      return RunFunction(function_index, rows, UploadRandomInputs(draws, rows.size(0)));
    }
    at::Tensor residuals = at::empty_like(rows);
    for (const auto& [function_index, draws] : draws_by_function) {
      const int64_t count = std::ssize(draws);
      const int64_t padded_count = network_.GetPaddedRowCount(count);
      at::Tensor indices = executor_.AllocateStagingTensor({padded_count}, at::kLong).zero_();
      std::ranges::transform(draws, indices.data_ptr<int64_t>(), &RowDraw::position);
      indices = executor_.CopyToDevice(indices);
      const at::Tensor part = RunFunction(function_index, rows.index_select(0, indices),
                                          UploadRandomInputs(draws, padded_count));
      residuals.index_copy_(0, indices.slice(0, 0, count), part.slice(0, 0, count));
    }
    return residuals;
  }

  RowRandomInputs UploadRandomInputs(std::span<const RowDraw> draws, int64_t padded_count) const {
    // One tensor, so that a GPU needs one transfer.
    const at::Tensor staged =
        executor_.AllocateStagingTensor({5 * padded_count}, at::kLong).zero_();
    auto* counter = staged.data_ptr<int64_t>();
    int64_t* draw_counter = counter + 2 * padded_count;
    int64_t* condition = counter + 4 * padded_count;
    for (const RowDraw& draw : draws) {
      const ConditionSampler& sampler = draw.request->condition_sampler;
      *counter++ = static_cast<int64_t>(draw.request->random_key);
      *counter++ = draw.row_index;
      *draw_counter++ = static_cast<int64_t>(sampler.draw_key());
      *draw_counter++ = sampler.has_draw_per_row() ? draw.row_index : 0;
      *condition++ = draw.condition;
    }
    return SplitRandomInputs(executor_.CopyToDevice(staged), UploadViewCodes(draws, padded_count));
  }

  at::Tensor UploadViewCodes(std::span<const RowDraw> draws, int64_t padded_count) const {
    const int64_t code_width = network_.GetViewCodeWidth();
    if (code_width == 0) return {};
    const at::Tensor staged =
        executor_.AllocateStagingTensor({padded_count, code_width}, at::kFloat).zero_();
    auto* code = staged.data_ptr<float>();
    for (const RowDraw& draw : draws) code = std::copy_n(draw.view_code, code_width, code);
    return executor_.CopyToDevice(staged);
  }

  const DenoiserNetwork& network_;
  const std::span<const RowSegment> segments_;
  DeviceExecutor& executor_;
};

}  // namespace

void RunPlainPass(const DenoiserNetwork& network, std::span<const RowSegment> segments,
                  DeviceExecutor& executor) {
  PlainPass(network, segments, executor).Run();
}

}  // namespace slideaug
