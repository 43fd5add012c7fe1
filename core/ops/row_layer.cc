#include "core/ops/row_layer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/ops/row_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/ops/row_layer.cc"
#include <hwy/foreach_target.h>  // Must precede highway.h.
//
#include <hwy/aligned_allocator.h>
#include <hwy/highway.h>

#ifndef SLIDEAUG_ROW_LAYER_SHARED
#define SLIDEAUG_ROW_LAYER_SHARED
namespace slideaug {
namespace {

// A step multiplies one 32-bit word of a packed row, which is one float, two int16 values or four
// bytes, by the weights of a panel of outputs.
constexpr int kPanelVectorCount = 2;
constexpr int kBytesPerStep = 4;

// A quantised input is stored as an unsigned byte, with this offset.
constexpr int kZeroPoint = 128;
constexpr float kMaxLevel = 127;

// Without VNNI, widening each pair of products to 32 bits takes as long as multiplying them. The
// products of a segment are therefore summed in 16 bits, in two groups for each output: bytes 0 and
// 1 of each step, and bytes 2 and 3. Quantisation limits the L2 norms of a group's inputs and
// weights, so by the Cauchy-Schwarz inequality no sum overflows. The limits cost little precision:
// normally distributed values reach them at about the scale at which they reach kMaxLevel.
constexpr int kStepsPerSegment = 8;
constexpr int kSegmentWidth = kStepsPerSegment * kBytesPerStep;
constexpr float kMaxInputNorm = 210;
constexpr float kMaxWeightNorm = 152;
constexpr float kMaxRoundingNorm = 2;  // Of 16 errors of 0.5.
static_assert((kMaxInputNorm + kMaxRoundingNorm) * (kMaxWeightNorm + kMaxRoundingNorm) < INT16_MAX);

// The L2 norm of a row, or of an output's weights, in int16. It bounds each value, and by the
// Cauchy-Schwarz inequality each sum.
constexpr float kInt16Norm = 32000;

// Keeps the squares of the values that determine a scale from underflowing.
constexpr float kMinScale = 1e-15F;

// The last floats of a packed row. The first holds the scale of a quantised row. They also keep
// consecutive rows out of the same cache set.
constexpr int64_t kRowTrailerSize = 16;

enum class Arithmetic : uint8_t {
  kFloat,
  kInt16Values,
  // The values are bytes.
  kInt16Sums,
  kInt32Sums,
};

}  // namespace

struct RowLayer::Packed {
  Arithmetic arithmetic;
  int64_t panel_width;
  void (*pack_row)(const Packed&, const float* row, float* packed_row);
  void (*multiply_rows)(const Packed&, const float* packed_rows, int64_t row_count, float* output,
                        std::span<const std::byte> upcoming_bytes);

  int64_t input_width = 0, output_width = 0;
  int64_t step_count = 0;
  // The words of each panel, ordered by step and then by output. Each sum of bytes is preceded by
  // its initial value, which cancels kZeroPoint.
  hwy::AlignedVector<uint32_t> words;
  std::vector<float> weight_scales;

  int64_t GetRowSize() const { return step_count + kRowTrailerSize; }
};

}  // namespace slideaug
#endif

HWY_BEFORE_NAMESPACE();
namespace slideaug::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Packed = RowLayer::Packed;
using FloatTag = hn::ScalableTag<float>;
using Int32Tag = hn::ScalableTag<int32_t>;
using Int16Tag = hn::ScalableTag<int16_t>;
using Int8Tag = hn::ScalableTag<int8_t>;
using ByteTag = hn::ScalableTag<uint8_t>;
using WordTag = hn::ScalableTag<uint32_t>;

constexpr int64_t kLaneCount = hn::MaxLanes(FloatTag());
constexpr int64_t kCacheLineBytes = 64;
constexpr int64_t kPanelWidth = kPanelVectorCount * kLaneCount;
// The accumulators of a tile and its operands fill the registers.
constexpr int kTileRowCount = kLaneCount == 16 ? 8 : 6;
constexpr Arithmetic kByteArithmetic = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
                                           ? Arithmetic::kInt16Sums
                                           : Arithmetic::kInt32Sums;

float ComputeMaxGroupNorm([[maybe_unused]] const float* row, [[maybe_unused]] int64_t width) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  const hn::FixedTag<float, 8> tag;
  auto max_sum = hn::Zero(tag);
  for (int64_t start = 0; start < width; start += kSegmentWidth) {
    auto sum = hn::Zero(tag);
    for (int offset = 0; offset < kSegmentWidth; offset += 8) {
      const auto values = hn::LoadU(tag, row + start + offset);
      sum = hn::MulAdd(values, values, sum);
    }
    sum = hn::Add(sum, hn::Reverse2(tag, sum));
    max_sum = hn::Max(max_sum, hn::Add(sum, hn::SwapAdjacentBlocks(sum)));
  }
  return std::sqrt(hn::ReduceMax(tag, max_sum));
#else
  return 0;
#endif
}

// Magnitudes are compared as integers, so the result is NaN if any value is.
float ComputeMaxMagnitude(const float* row, int64_t width) {
  const auto load = [&](int64_t index) HWY_ATTR {
    return hn::BitCast(Int32Tag(), hn::Abs(hn::LoadU(FloatTag(), row + index)));
  };
  auto max_bits = hn::Zero(Int32Tag());
  for (int64_t index = 0; index < width; index += 2 * kLaneCount)
    max_bits = hn::Max(max_bits, hn::Max(load(index), load(index + kLaneCount)));
  return std::bit_cast<float>(hn::ReduceMax(Int32Tag(), max_bits));
}

// Rounds two vectors of scaled values.
HWY_INLINE hn::Vec<Int16Tag> QuantizePair(const float* values, hn::Vec<FloatTag> inverse_scale) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the mantissa.
  const auto rounding_offset = hn::Set(FloatTag(), 0x1.8p23F);
  const auto quantize = [&](int64_t index) HWY_ATTR {
    const auto sum =
        hn::MulAdd(hn::LoadU(FloatTag(), values + index), inverse_scale, rounding_offset);
    return hn::Sub(hn::BitCast(Int32Tag(), sum), hn::BitCast(Int32Tag(), rounding_offset));
  };
  return hn::OrderedDemote2To(Int16Tag(), quantize(0), quantize(kLaneCount));
}

void QuantizeRowToInt16(const Packed& layer, const float* row, float* packed_row) {
  const int64_t width = 2 * layer.step_count;
  const auto add_squares = [&](int64_t index, hn::Vec<FloatTag> sum) HWY_ATTR {
    const auto first = hn::LoadU(FloatTag(), row + index);
    const auto second = hn::LoadU(FloatTag(), row + index + kLaneCount);
    return hn::Add(sum, hn::MulAdd(first, first, hn::Mul(second, second)));
  };
  auto squares = hn::Zero(FloatTag());
  for (int64_t index = 0; index < width; index += 2 * kLaneCount)
    squares = add_squares(index, squares);
  // std::max keeps a NaN in its first argument.
  const float scale =
      std::max(std::sqrt(hn::ReduceSum(FloatTag(), squares)) / kInt16Norm, kMinScale);
  packed_row[layer.step_count] = scale;
  const auto inverse_scale = hn::Set(FloatTag(), 1 / scale);
  for (int64_t index = 0; index < width; index += 2 * kLaneCount) {
    hn::StoreU(hn::BitCast(FloatTag(), QuantizePair(row + index, inverse_scale)), FloatTag(),
               packed_row + index / 2);
  }
}

void QuantizeRowToInt8(const Packed& layer, const float* row, float* packed_row) {
  const int64_t width = layer.step_count * kBytesPerStep;
  // std::max keeps a NaN in its first argument.
  const float scale =
      std::max(ComputeMaxMagnitude(row, width) / kMaxLevel,
               std::max(kMinScale, ComputeMaxGroupNorm(row, width) / kMaxInputNorm));
  packed_row[layer.step_count] = scale;
  const auto inverse_scale = hn::Set(FloatTag(), 1 / scale);
  auto* bytes = reinterpret_cast<uint8_t*>(packed_row);
  for (int64_t index = 0; index < width; index += 4 * kLaneCount) {
    const auto levels =
        hn::OrderedDemote2To(Int8Tag(), QuantizePair(row + index, inverse_scale),
                             QuantizePair(row + index + 2 * kLaneCount, inverse_scale));
    hn::StoreU(hn::Add(hn::BitCast(ByteTag(), levels), hn::Set(ByteTag(), kZeroPoint)), ByteTag(),
               bytes + index);
  }
}

void CopyRow(const Packed& layer, const float* row, float* packed_row) {
  std::copy_n(row, layer.step_count, packed_row);
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadWords(const uint32_t* words, int vector_index) {
  return hn::BitCast(Tag(), hn::Load(WordTag(), words + vector_index * kLaneCount));
}

// Emits no instruction. Without it, GCC reorders the integer sums and spills most of them, which
// halves the speed.
template <typename Vector>
HWY_INLINE void PinToRegister([[maybe_unused]] Vector& vector) {
#if HWY_TARGET <= HWY_SSE2
  asm volatile("" : "+v"(vector.raw));
#endif
}

// The sums of kRowCount rows and one panel. The constant loops are unrolled into registers.
template <typename Tag, int kRowCount>
struct Tile {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array would drop the vector's attributes
  hn::Vec<Tag> sums[kRowCount][kPanelVectorCount];

  // Calls `function(sum, row_index, vector_index)` for each sum.
  template <typename Function>
  HWY_INLINE void ForEachSum(const Function& function) {
    HWY_UNROLL(16)
    for (int index = 0; index < kRowCount * kPanelVectorCount; ++index) {
      const int row_index = index / kPanelVectorCount;
      const int vector_index = index % kPanelVectorCount;
      function(sums[row_index][vector_index], row_index, vector_index);
    }
  }
};

template <Arithmetic kArithmetic, typename Tag, int kRowCount>
HWY_INLINE void AccumulateStep(const uint32_t* words, const float* rows, int64_t row_size,
                               Tile<Tag, kRowCount>& tile) {
  tile.ForEachSum([&](hn::Vec<Tag>& sum, int row_index, int vector_index) HWY_ATTR {
    uint32_t word = 0;
    std::memcpy(&word, rows + row_index * row_size, sizeof(word));
    const auto inputs = hn::Set(WordTag(), word);
    if constexpr (kArithmetic == Arithmetic::kFloat) {
      sum = hn::MulAdd(hn::BitCast(Tag(), inputs), LoadWords<Tag>(words, vector_index), sum);
    } else if constexpr (kArithmetic == Arithmetic::kInt16Values) {
      sum = hn::Add(sum, hn::WidenMulPairwiseAdd(Tag(), hn::BitCast(Int16Tag(), inputs),
                                                 LoadWords<Int16Tag>(words, vector_index)));
    } else if constexpr (kArithmetic == Arithmetic::kInt32Sums) {
      sum = hn::SumOfMulQuadAccumulate(Tag(), hn::BitCast(ByteTag(), inputs),
                                       LoadWords<Int8Tag>(words, vector_index), sum);
    } else {
      // The sum may wrap around, because only its final value must fit.
      sum = hn::Add(sum, hn::SatWidenMulPairwiseAdd(Tag(), hn::BitCast(ByteTag(), inputs),
                                                    LoadWords<Int8Tag>(words, vector_index)));
    }
    PinToRegister(sum);
  });
}

// Adds `step_count` steps to `tile`, and returns the words that follow theirs.
template <Arithmetic kArithmetic, typename Tag, int kRowCount>
HWY_INLINE const uint32_t* AccumulateSteps(const uint32_t* words, const float* rows,
                                           int64_t row_size, int64_t step_count,
                                           Tile<Tag, kRowCount>& tile) {
  const float* end = rows + step_count;
  if constexpr (kArithmetic == Arithmetic::kInt16Values) {
    // GCC spills these sums if it unrolls the loop or allows for an empty one.
    HWY_ASSUME(step_count > 0);
    HWY_UNROLL(1)
    for (; rows != end; ++rows, words += kPanelWidth)
      AccumulateStep<kArithmetic>(words, rows, row_size, tile);
  } else {
    HWY_UNROLL(2)
    for (; rows != end; ++rows, words += kPanelWidth)
      AccumulateStep<kArithmetic>(words, rows, row_size, tile);
  }
  return words;
}

template <Arithmetic kArithmetic, typename Tag, int kRowCount>
HWY_INLINE const uint32_t* ComputeByteSums(const uint32_t* words, const float* rows,
                                           int64_t row_size, int64_t step_count,
                                           Tile<Tag, kRowCount>& tile) {
  tile.ForEachSum([&](hn::Vec<Tag>& sum, int /*row_index*/, int vector_index)
                      HWY_ATTR { sum = LoadWords<Tag>(words, vector_index); });
  return AccumulateSteps<kArithmetic>(words + kPanelWidth, rows, row_size, step_count, tile);
}

template <Arithmetic kArithmetic, int kRowCount>
HWY_NOINLINE void MultiplyTile(const Packed& layer, const uint32_t* words,
                               const float* weight_scales, const float* rows, float* output) {
  const int64_t row_size = layer.GetRowSize();
  const int64_t step_count = layer.step_count;
  const int64_t output_stride = RowLayer::PadWidth(layer.output_width);
  const auto store = [&](hn::Vec<FloatTag> values, int row_index, int vector_index) HWY_ATTR {
    hn::StoreU(values, FloatTag(), output + row_index * output_stride + vector_index * kLaneCount);
  };
  const auto dequantize = [&](hn::Vec<Int32Tag> sum, int row_index, int vector_index) HWY_ATTR {
    const auto scales = hn::Mul(hn::LoadU(FloatTag(), weight_scales + vector_index * kLaneCount),
                                hn::Set(FloatTag(), rows[row_index * row_size + step_count]));
    store(hn::Mul(hn::ConvertTo(FloatTag(), sum), scales), row_index, vector_index);
  };
  if constexpr (kArithmetic == Arithmetic::kFloat) {
    Tile<FloatTag, kRowCount> tile{};
    AccumulateSteps<kArithmetic>(words, rows, row_size, step_count, tile);
    tile.ForEachSum(store);
  } else if constexpr (kArithmetic == Arithmetic::kInt16Values) {
    Tile<Int32Tag, kRowCount> tile{};
    AccumulateSteps<kArithmetic>(words, rows, row_size, step_count, tile);
    tile.ForEachSum([](hn::Vec<Int32Tag>& sum, int /*row_index*/, int /*vector_index*/)
                        HWY_ATTR { PinToRegister(sum); });
    tile.ForEachSum(dequantize);
  } else if constexpr (kArithmetic == Arithmetic::kInt32Sums) {
    Tile<Int32Tag, kRowCount> tile;
    ComputeByteSums<kArithmetic>(words, rows, row_size, step_count, tile);
    tile.ForEachSum(dequantize);
  } else {
    Tile<Int32Tag, kRowCount> totals{};
    for (int64_t step = 0; step < step_count; step += kStepsPerSegment) {
      Tile<Int16Tag, kRowCount> tile;
      words = ComputeByteSums<kArithmetic>(words, rows + step, row_size, kStepsPerSegment, tile);
      tile.ForEachSum([&](hn::Vec<Int16Tag> sum, int row_index, int vector_index) HWY_ATTR {
        auto& total = totals.sums[row_index][vector_index];
        total = hn::Add(total, hn::WidenMulPairwiseAdd(Int32Tag(), sum, hn::Set(Int16Tag(), 1)));
      });
    }
    totals.ForEachSum(dequantize);
  }
}

template <Arithmetic kArithmetic>
void MultiplyPanels(const Packed& layer, const float* rows, int64_t row_count, float* output,
                    std::span<const std::byte> upcoming_bytes) {
  const int64_t output_stride = RowLayer::PadWidth(layer.output_width);
  const int64_t panel_count = (layer.output_width + kPanelWidth - 1) / kPanelWidth;
  const int64_t panel_size = std::ssize(layer.words) / panel_count;
  // Each tile prefetches a few lines, because a burst would stall the core.
  const int64_t lines_per_tile =
      1 + std::ssize(upcoming_bytes) * kTileRowCount / (kCacheLineBytes * panel_count * row_count);
  int64_t prefetched_bytes = 0;
  for (int64_t panel_index = 0; panel_index < panel_count; ++panel_index) {
    const int64_t column = panel_index * kPanelWidth;
    int64_t row_index = 0;
    const auto multiply_tiles = [&]<int kRowCount>() HWY_ATTR {
      for (; row_index + kRowCount <= row_count; row_index += kRowCount) {
        const int64_t end = std::min(prefetched_bytes + lines_per_tile * kCacheLineBytes,
                                     std::ssize(upcoming_bytes));
        for (; prefetched_bytes < end; prefetched_bytes += kCacheLineBytes)
          __builtin_prefetch(&upcoming_bytes[prefetched_bytes], /*rw=*/0, /*locality=*/2);
        MultiplyTile<kArithmetic, kRowCount>(
            layer, &layer.words[panel_index * panel_size], &layer.weight_scales[column],
            rows + row_index * layer.GetRowSize(), output + row_index * output_stride + column);
      }
    };
    multiply_tiles.template operator()<kTileRowCount>();
    multiply_tiles.template operator()<2>();
    multiply_tiles.template operator()<1>();
  }
}

Packed SelectKernels(RowLayer::Precision precision) {
  using enum Arithmetic;
  if (precision == RowLayer::Precision::kFloat32)
    return {kFloat, kPanelWidth, CopyRow, MultiplyPanels<kFloat>};
  if (precision == RowLayer::Precision::kInt16)
    return {kInt16Values, kPanelWidth, QuantizeRowToInt16, MultiplyPanels<kInt16Values>};
  return {kByteArithmetic, kPanelWidth, QuantizeRowToInt8, MultiplyPanels<kByteArithmetic>};
}

}  // namespace
}  // namespace slideaug::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace slideaug {
namespace {

HWY_EXPORT(SelectKernels);

// `weights` are those of one output, padded with zeros.
float ComputeWeightScale(std::span<const float> weights, Arithmetic arithmetic) {
  double scale = kMinScale;
  if (arithmetic == Arithmetic::kInt16Values) {
    double square_sum = 0;
    for (const double weight : weights) square_sum += weight * weight;
    return static_cast<float>(std::max(scale, std::sqrt(square_sum) / kInt16Norm));
  }
  for (const double weight : weights) scale = std::max(scale, std::abs(weight) / kMaxLevel);
  if (arithmetic == Arithmetic::kInt32Sums) return static_cast<float>(scale);
  for (; !weights.empty(); weights = weights.subspan(kSegmentWidth)) {
    std::array<double, 2> square_sums{};
    for (int index = 0; index < kSegmentWidth; index += 2) {
      const double first = weights[index];
      const double second = weights[index + 1];
      square_sums[index / 2 % 2] += first * first + second * second;
      // The instruction saturates the sum of two products. Rounding adds at most 1 to this sum.
      scale = std::max(scale, std::abs(first + second) / kMaxLevel);
    }
    scale = std::max(scale, std::sqrt(std::ranges::max(square_sums)) / kMaxWeightNorm);
  }
  return static_cast<float>(scale);
}

// Returns the words of one output, in the order in which the kernel reads them.
std::vector<uint32_t> QuantizeWeights(std::span<const float> weights, float scale,
                                      Arithmetic arithmetic) {
  std::vector<uint32_t> words;
  if (arithmetic == Arithmetic::kInt16Values) {
    const auto quantize = [&](size_t index) {
      return static_cast<int16_t>(std::lrint(weights[index] / scale));
    };
    for (size_t index = 0; index < weights.size(); index += 2)
      words.push_back(std::bit_cast<uint32_t>(std::array{quantize(index), quantize(index + 1)}));
    return words;
  }
  const bool has_segments = arithmetic == Arithmetic::kInt16Sums;
  const size_t sum_width = has_segments ? kSegmentWidth : weights.size();
  for (; !weights.empty(); weights = weights.subspan(sum_width)) {
    const size_t initial_value_index = words.size();
    words.push_back(0);
    std::array<uint32_t, 2> offsets{};  // Of each group, modulo 2^32.
    for (size_t start = 0; start < sum_width; start += kBytesPerStep) {
      std::array<int8_t, kBytesPerStep> levels{};
      for (size_t index = 0; index < levels.size(); ++index) {
        levels[index] = static_cast<int8_t>(std::lrint(weights[start + index] / scale));
        offsets[index / 2] -= kZeroPoint * levels[index];
      }
      words.push_back(std::bit_cast<uint32_t>(levels));
    }
    words[initial_value_index] =
        has_segments ? (offsets[0] & 0xFFFF) | offsets[1] << 16 : offsets[0] + offsets[1];
  }
  return words;
}

}  // namespace

RowLayer::RowLayer(std::span<const float> weight, int64_t input_width, Precision precision) {
  Packed layer = HWY_DYNAMIC_DISPATCH(SelectKernels)(precision);
  const bool is_quantized = precision != Precision::kFloat32;
  layer.input_width = input_width;
  layer.output_width = std::ssize(weight) / input_width;
  layer.step_count =
      is_quantized ? PadWidth(input_width) / (precision == Precision::kInt8 ? kBytesPerStep : 2)
                   : input_width;
  layer.weight_scales.resize(PadWidth(layer.output_width));
  const int64_t panel_count = (layer.output_width - 1) / layer.panel_width + 1;
  std::vector<float> padded_weights(is_quantized ? PadWidth(input_width) : input_width);
  std::vector<uint32_t> words(input_width);
  for (int64_t column = 0; column < layer.output_width; ++column) {
    std::ranges::copy(weight.subspan(column * input_width, input_width), padded_weights.begin());
    if (is_quantized) {
      layer.weight_scales[column] = ComputeWeightScale(padded_weights, layer.arithmetic);
      words = QuantizeWeights(padded_weights, layer.weight_scales[column], layer.arithmetic);
    } else {
      std::memcpy(words.data(), padded_weights.data(), words.size() * sizeof(float));
    }
    const int64_t panel_size = std::ssize(words) * layer.panel_width;
    layer.words.resize(panel_count * panel_size);
    const int64_t start = column / layer.panel_width * panel_size + column % layer.panel_width;
    for (int64_t index = 0; index < std::ssize(words); ++index)
      layer.words[start + index * layer.panel_width] = words[index];
  }
  packed_ = std::make_shared<const Packed>(std::move(layer));
}

int64_t RowLayer::GetPackedRowSize() const { return packed_->GetRowSize(); }

int64_t RowLayer::GetOutputStride() const { return PadWidth(packed_->output_width); }

void RowLayer::PackRow(float* row, int64_t row_index, float* packed_rows) const {
  std::fill(row + packed_->input_width, row + PadWidth(packed_->input_width), 0.F);
  packed_->pack_row(*packed_, row, packed_rows + row_index * packed_->GetRowSize());
}

void RowLayer::MultiplyRows(const float* packed_rows, int64_t row_count, float* output,
                            std::span<const std::byte> upcoming_bytes) const {
  if (row_count > 0)
    packed_->multiply_rows(*packed_, packed_rows, row_count, output, upcoming_bytes);
}

float* GetThreadScratch(int64_t float_count) {
  thread_local hwy::AlignedVector<float> scratch;
  if (std::ssize(scratch) < float_count) scratch.resize(float_count);
  return scratch.data();
}

}  // namespace slideaug
#endif
