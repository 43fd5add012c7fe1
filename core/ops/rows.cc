#include "core/ops/rows.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "core/ops/kernels/launch.h"
#include "core/ops/row_host.h"
#include "core/runtime/tensors.h"

namespace slideaug {
namespace {

// The kernels do not write to a block's input.
MatrixView ViewRows(const RowBlock& rows, const std::byte* data) {
  return {const_cast<std::byte*>(data), ToScalarType(rows.dtype), rows.width};
}

int64_t CountColumnGroups(int64_t width) { return (width + kGroupWidth - 1) / kGroupWidth; }

template <typename Kernel>
void LaunchOnColumnGroups(c10::Device device, const RowBlock& rows, const Kernel& kernel) {
  LaunchKernel(device, rows.row_count, 1, CountColumnGroups(rows.width), kernel);
}

}  // namespace

void CopyRows(const RowBlock& rows) {
  if (!rows.device) return CopyHostRows(rows);
  LaunchOnColumnGroups(
      *rows.device, rows,
      CopyRowsKernel{ViewRows(rows, rows.input), rows.output == rows.input ? nullptr : rows.output,
                     rows.faults, static_cast<int>(rows.width)});
}

void StandardizeRows(const RowBlock& rows, const Standardization& standardization,
                     const at::Tensor& output) {
  const auto* mean = standardization.mean.const_data_ptr<float>();
  const auto* inverse_scale = standardization.inverse_scale.const_data_ptr<float>();
  if (!rows.device) return StandardizeHostRows(rows, mean, inverse_scale, output.data_ptr<float>());
  LaunchOnColumnGroups(*rows.device, rows,
                       StandardizeRowsKernel{ViewRows(rows, rows.input), ToMatrixView(output), mean,
                                             inverse_scale, static_cast<int>(rows.width)});
}

void AddResiduals(const RowBlock& rows, const Standardization& standardization,
                  const at::Tensor& residuals, const PairedTail* tails) {
  const auto* scale = standardization.scale.const_data_ptr<float>();
  const MatrixView residual_view = ToMatrixView(residuals);
  if (!rows.device) {
    return AddHostResiduals(rows, scale, residuals.const_data_ptr<float>(),
                            residual_view.row_stride);
  }
  LaunchOnColumnGroups(
      *rows.device, rows,
      AddResidualsKernel{ViewRows(rows, rows.input), ViewRows(rows, rows.output), residual_view,
                         standardization.mean.const_data_ptr<float>(), scale, tails, rows.faults,
                         static_cast<int>(rows.width)});
}

RowLayer MakeRowLayer(const at::Tensor& weight, Placement placement) {
  using enum RowLayer::Precision;
  const auto precision = placement.int8 ? kInt8 : placement.dtype == at::kShort ? kInt16 : kFloat32;
  const at::Tensor values = weight.contiguous();
  return {std::span(values.const_data_ptr<float>(), values.numel()), values.size(1), precision};
}

MatrixView ToMatrixView(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.stride(-1) == 1 || tensor.size(-1) == 1,
              "the rows of a matrix must be contiguous; got the strides ", tensor.strides());
  return {tensor.data_ptr(), tensor.scalar_type(), tensor.dim() == 1 ? 0 : tensor.stride(0)};
}

at::Tensor WrapInputRows(const RowBlock& rows) {
  // The target device saves a query of the driver.
  return at::for_blob(const_cast<std::byte*>(rows.input), {rows.row_count, rows.width})
      .options(at::TensorOptions(ToScalarType(rows.dtype)).device(rows.device))
      .target_device(rows.device)
      .make_tensor();
}

void PrepareReport(const RowBlock& rows, RowSelection selection, float* sample) {
  const int64_t first_offset = selection.count > 0 ? selection.first_offset : 0;
  MatrixView sampled_rows = ViewRows(rows, rows.input + first_offset * rows.GetRowBytes());
  sampled_rows.row_stride *= selection.stride;
  const int64_t value_count = selection.count * rows.width;
  LaunchKernel(rows.device.value_or(c10::kCPU), 1, 1, std::max(rows.row_count, value_count),
               PrepareReportKernel{rows.faults, rows.row_count, sampled_rows, sample, value_count,
                                   static_cast<int>(rows.width)});
}

void LaunchRowKernel(c10::Device device, int64_t row_count, const PairedCoordinatesKernel& kernel) {
  LaunchKernel(device, row_count, 1, CountColumnGroups(kernel.rank), kernel);
}

void LaunchRowKernel(c10::Device device, const RowCountersKernel& kernel) {
  LaunchKernel(device, 1, 1, kernel.row_count, kernel);
}

}  // namespace slideaug
