#include "core/ops/int8.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "core/ops/kernels/launch.h"
#include "core/ops/onednn.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

// A quantised value q of a row represents minimum + scale * q.
struct RowQuantization {
  float minimum, scale;
};

// Maps the bits of a float to an integer with the same ordering, in which NaN lies beyond infinity.
// The mapping is its own inverse.
constexpr int32_t ToOrderedBits(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

SLIDEAUG_CPU_CLONES void QuantizeRows(const float* __restrict input, int64_t row_count,
                                      int64_t width, uint8_t* __restrict output,
                                      RowQuantization* __restrict quantizations) {
  for (int64_t row = 0; row < row_count; ++row) {
    // Unlike their floating-point forms, integer min and max vectorise and propagate NaN.
    int32_t min_bits = 0;
    int32_t max_bits = 0;
    for (int64_t i = row * width; i < (row + 1) * width; ++i) {
      const int32_t bits = ToOrderedBits(std::bit_cast<int32_t>(input[i]));
      min_bits = std::min(min_bits, bits);
      max_bits = std::max(max_bits, bits);
    }
    const auto minimum = std::bit_cast<float>(ToOrderedBits(min_bits));
    const float range = std::bit_cast<float>(ToOrderedBits(max_bits)) - minimum;
    // `range * 0` makes the scale NaN if the row is not finite.
    quantizations[row] = {minimum, std::max(range / 255, 1e-30F) + range * 0};
  }
  for (int64_t row = 0; row < row_count; ++row) {
    const float inverse_scale = 1 / quantizations[row].scale;
    const float offset = 0.5F - quantizations[row].minimum * inverse_scale;
    for (int64_t i = row * width; i < (row + 1) * width; ++i)
      output[i] = static_cast<uint8_t>(static_cast<int32_t>(input[i] * inverse_scale + offset));
  }
}

// Grid: (row, 1, output column). Converts the integer products to float32 and applies the epilogue.
template <Epilogue kEpilogue>
struct DequantizeKernel {
  const int32_t* accumulators;
  const RowQuantization* quantizations;
  const float* weight_scales;
  const float* weight_sums;
  const float* addend;  // A bias vector, or the matrix to accumulate.
  float* output;
  int64_t width;

  SLIDEAUG_HOST_DEVICE void operator()(int64_t row, int /*unused*/, int column) const {
    const int64_t index = row * width + column;
    const float value =
        static_cast<float>(accumulators[index]) * weight_scales[column] * quantizations[row].scale +
        (weight_sums[column] * quantizations[row].minimum +
         addend[kEpilogue == Epilogue::kAccumulate ? index : column]);
    output[index] = kEpilogue == Epilogue::kBiasGelu ? ComputeGelu(value) : value;
  }
};

template <Epilogue kEpilogue>
class Int8Dense : public Dense {
 public:
  explicit Int8Dense(const at::Tensor& weight) {
    // Without VNNI, pairs of products are summed in 16 bits, which 8-bit weights would overflow.
    const int max_level = CpuHasVnni() ? 127 : 63;
    weight_scales_ = weight.abs().amax(1).clamp_min(1e-30) / max_level;
    const at::Tensor quantized_weight = (weight / weight_scales_.unsqueeze(1)).round();
    weight_sums_ = quantized_weight.sum(1) * weight_scales_;
    matmul_ = MakeOneDnnInt8Matmul(quantized_weight.to(at::kChar));
  }

  at::Tensor operator()(const at::Tensor& input, const at::Tensor& addend) const override {
    constexpr bool kAccumulate = kEpilogue == Epilogue::kAccumulate;
    const int64_t row_count = input.size(0);
    const int64_t input_width = input.size(1);
    const int64_t output_width = weight_scales_.numel();
    at::Tensor output = kAccumulate ? addend : at::empty({row_count, output_width}, at::kFloat);
    // The rows are divided evenly among the blocks.
    const int64_t block_count = (row_count - 1) / kMaxRowsPerBlock + 1;
    const int64_t rows_per_block = (row_count - 1) / block_count + 1;
    const at::Tensor quantized_input = at::empty({rows_per_block, input_width}, at::kByte);
    const at::Tensor accumulators = at::empty({rows_per_block, output_width}, at::kInt);
    std::vector<RowQuantization> quantizations(rows_per_block);
    for (int64_t first_row = 0; first_row < row_count; first_row += rows_per_block) {
      const int64_t block_row_count = std::min(rows_per_block, row_count - first_row);
      QuantizeRows(input.data_ptr<float>() + first_row * input_width, block_row_count, input_width,
                   quantized_input.data_ptr<uint8_t>(), quantizations.data());
      matmul_(quantized_input, accumulators);
      float* block_output = output.data_ptr<float>() + first_row * output_width;
      LaunchCpuKernel(
          {static_cast<int>(block_row_count), 1, static_cast<int>(output_width)},
          DequantizeKernel<kEpilogue>{
              accumulators.data_ptr<int32_t>(), quantizations.data(),
              weight_scales_.data_ptr<float>(), weight_sums_.data_ptr<float>(),
              kAccumulate ? block_output : addend.data_ptr<float>(), block_output, output_width});
    }
    return output;
  }

 private:
  static constexpr int64_t kMaxRowsPerBlock = 256;

  at::Tensor weight_scales_;
  at::Tensor weight_sums_;  // The sum of the dequantised weights of each output.
  MatmulFunction matmul_;
};

}  // namespace

std::unique_ptr<Dense> MakeInt8Dense(const at::Tensor& weight, Epilogue epilogue) {
  using enum Epilogue;
  if (epilogue == kBias) return std::make_unique<Int8Dense<kBias>>(weight);
  if (epilogue == kBiasGelu) return std::make_unique<Int8Dense<kBiasGelu>>(weight);
  return std::make_unique<Int8Dense<kAccumulate>>(weight);
}

}  // namespace slideaug
