// Compares the row kernels of each instruction set with LibTorch in float64.

#include "core/ops/rows.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/corrcoef.h>
#include <hwy/targets.h>

#include <cmath>
#include <random>

#include "absl/strings/str_cat.h"
#include "core/ops/noise.h"
#include "core/ops/row_transformer.h"
#include "core/runtime/aten.h"
#include "core/runtime/tensors.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

class RowKernelTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    if ((hwy::SupportedTargets() & GetParam()) == 0)
      GTEST_SKIP() << "this CPU lacks " << hwy::TargetName(GetParam());
    hwy::SetSupportedTargetsForTest(GetParam());
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  at::Tensor DrawMatrix(int64_t height, int64_t width) {
    return at::randn({height, width}, generator_);
  }

  at::Generator generator_ = at::detail::createCPUGenerator(0);
};

at::Tensor MultiplyRows(const RowLayer& layer, const at::Tensor& rows, int64_t output_width) {
  const auto [row_count, width] = std::pair(rows.size(0), rows.size(1));
  std::vector<float> packed_rows(row_count * layer.GetPackedRowSize());
  for (int64_t index = 0; index < row_count; ++index) {
    const at::Tensor row = at::full({RowLayer::PadWidth(width)}, NAN);
    row.narrow(0, 0, width).copy_(rows[index]);
    layer.PackRow(row.data_ptr<float>(), index, packed_rows.data());
  }
  const at::Tensor output = at::empty({row_count, layer.GetOutputStride()});
  layer.MultiplyRows(packed_rows.data(), row_count, output.data_ptr<float>());
  return output.narrow(1, 0, output_width);
}

TEST_P(RowKernelTest, LayerMatchesProductAndIsolatesRows) {
  static const std::array kPrecisions = {std::pair{Placement{.int8 = true}, 0.03},
                                         std::pair{Placement{.dtype = at::kShort}, 5e-4},
                                         std::pair{Placement(), 1e-5}};
  std::mt19937 random(0);
  for (int iteration = 0; iteration < 18; ++iteration) {
    const auto input_width = static_cast<int64_t>(1 + random() % 300);
    const auto output_width = static_cast<int64_t>(10 + random() % 70);
    const auto& [placement, tolerance] = kPrecisions[iteration % 3];
    SCOPED_TRACE(
        absl::StrCat(input_width, " to ", output_width, " in ", GetPrecisionName(placement)));
    const at::Tensor weight = DrawMatrix(output_width, input_width);
    const at::Tensor rows = DrawMatrix(19, input_width) * (4 * DrawMatrix(19, 1)).exp();
    const RowLayer layer = MakeRowLayer(weight, placement);
    const at::Tensor actual = MultiplyRows(layer, rows, output_width);
    const at::Tensor expected = rows.to(at::kDouble).mm(weight.to(at::kDouble).t());
    EXPECT_LT(((actual - expected).norm(2, 1) / expected.norm(2, 1)).max().item<double>(),
              tolerance);

    rows[2][input_width / 2] = iteration % 4 < 2 ? NAN : INFINITY;
    const at::Tensor shifted = MultiplyRows(layer, rows.slice(0, 2), output_width);
    EXPECT_FALSE(shifted[0].isfinite().any().item<bool>());
    EXPECT_TRUE(shifted.slice(0, 1).equal(actual.slice(0, 3)));
  }
}

// `values` is a contiguous matrix.
TokenRows ToTokenRows(const at::Tensor& values, const at::Tensor& bias) {
  return {values.data_ptr<float>(), bias.data_ptr<float>(), values.size(0), values.size(1),
          values.size(1)};
}

at::Tensor NormalizeDimension(const at::Tensor& values, int64_t dimension) {
  return values * (values.square().mean(dimension, /*keepdim=*/true) + 0.01).rsqrt();
}

TEST_P(RowKernelTest, GeluAndNormalizationMatchEquations) {
  const at::Tensor rows = DrawMatrix(40, 96) * (2 * DrawMatrix(40, 1)).exp();
  const at::Tensor bias = DrawMatrix(1, 96);
  const at::Tensor inputs = (rows + bias).to(at::kDouble);
  const at::Tensor activations = rows.clone();
  ApplyGeluToRows(ToTokenRows(activations, bias));
  EXPECT_TRUE(activations.to(at::kDouble).allclose(at::gelu(inputs), 2e-7, 2e-6));

  const at::Tensor stream = DrawMatrix(40, 96);
  const at::Tensor sums = inputs + stream;
  AccumulateAndNormalizeRows(ToTokenRows(rows, bias), stream.data_ptr<float>(), 0.01F);
  EXPECT_TRUE(stream.equal(sums.to(at::kFloat)));
  EXPECT_TRUE(rows.to(at::kDouble).allclose(NormalizeDimension(sums, 1), 1e-6));
}

TEST_P(RowKernelTest, AttentionMatchesEquations) {
  for (const int key_count : {1, 5, FewKeyAttention::kMaxKeyCount}) {
    const FewKeyAttention attention{
        .group_count = 2, .head_width = 6, .key_count = key_count, .epsilon = 0.01F};
    const at::Tensor queries = DrawMatrix(7, 96);
    const at::Tensor query_bias = DrawMatrix(1, 96);
    const at::Tensor keys_and_values = DrawMatrix(key_count, 192);
    const at::Tensor key_value_bias = DrawMatrix(1, 192);
    const at::Tensor gain = DrawMatrix(6, 1) * 10;
    const at::Tensor shift = DrawMatrix(6, 1);

    // The dimensions are the query, the key, the group, the index within a head, and the head.
    const at::Tensor pairs =
        (keys_and_values + key_value_bias).to(at::kDouble).view({-1, 2, 2, 6, 8});
    const at::Tensor heads = (queries + query_bias).to(at::kDouble).view({-1, 1, 2, 6, 8});
    const at::Tensor logits = ((NormalizeDimension(heads, -2) * gain + shift) *
                               NormalizeDimension(pairs.select(1, 0), -2))
                                  .sum(-2, /*keepdim=*/true);
    const at::Tensor expected = (logits.softmax(1) * pairs.select(1, 1)).sum(1).flatten(1);

    std::vector<float> packed_keys(attention.GetPackedKeysSize(), NAN);
    attention.PackKeys(ToTokenRows(keys_and_values, key_value_bias), packed_keys.data());
    attention.AttendRows(ToTokenRows(queries, query_bias), gain.data_ptr<float>(),
                         shift.data_ptr<float>(), packed_keys.data());
    EXPECT_LT((queries - expected).abs().max().item<double>(), 1e-4) << key_count;
  }
}

// A row that is parallel to an output's weights gives the largest possible sums.
TEST_P(RowKernelTest, IntegerSumsDoNotOverflow) {
  const at::Tensor is_kept = at::rand({40, 256}, generator_) < at::rand({40, 1}, generator_).pow(2);
  const at::Tensor weight = at::cat({at::ones({1, 256}), -at::ones({1, 256}), DrawMatrix(20, 256),
                                     DrawMatrix(40, 256).sign() * is_kept});
  const at::Tensor rows = at::cat({weight, -weight});
  const at::Tensor norm_products = rows.norm(2, 1).outer(weight.norm(2, 1));
  for (const Placement placement : {Placement{.int8 = true}, Placement{.dtype = at::kShort}}) {
    const at::Tensor actual = MultiplyRows(MakeRowLayer(weight, placement), rows, weight.size(0));
    EXPECT_TRUE(((actual - rows.mm(weight.t())).abs() <= 0.03 * norm_products).all().item<bool>());
  }
}

TEST_P(RowKernelTest, RowOperationsRoundLikeLibTorchAndFindFaults) {
  for (const auto& [dtype, largest] : {std::pair{DType::kFloat16, 65504.0},
                                       {DType::kBFloat16, 3.3895313892515355e38},
                                       {DType::kFloat32, 3.4028234663852886e38},
                                       {DType::kFloat64, 3.4028234663852886e38}}) {
    for (const std::optional<c10::Device> device : {std::optional<c10::Device>(), {c10::kCPU}}) {
      for (const int64_t width : {1, 37, 64}) {
        SCOPED_TRACE(absl::StrCat(Info(dtype).name, ", ", width, device ? ", kernels" : ""));
        // The residuals' products are exact, so a fused multiply-add gives the same sums.
        const Standardization standardization{DrawMatrix(1, width)[0], at::full({width}, 2.F),
                                              at::full({width}, 0.5F)};
        const at::Tensor input = DrawMatrix(6, width).to(ToScalarType(dtype));
        const at::Tensor residuals = DrawMatrix(6, width);
        input[1][width - 1] = NAN;
        input[2][0] = -INFINITY;
        input.slice(0, 3, 5).select(1, width / 2).fill_(largest);
        residuals[3][width / 2] = largest / 256;
        residuals[4][width / 2] = 0;
        const at::Tensor output = at::empty_like(input);
        const at::Tensor faults = at::zeros({6, 2}, at::kByte);
        const RowBlock rows{.input = static_cast<std::byte*>(input.data_ptr()),
                            .output = static_cast<std::byte*>(output.data_ptr()),
                            .faults = static_cast<RowFaults*>(faults.data_ptr()),
                            .device = device,
                            .dtype = dtype,
                            .width = width,
                            .row_count = 6};
        const auto expect_equal = [](const at::Tensor& actual, const at::Tensor& expected) {
          EXPECT_TRUE(actual.allclose(expected.to(actual.dtype()), 0, 0, /*equal_nan=*/true));
        };

        CopyRows(rows);
        expect_equal(output, input);
        expect_equal(faults.flatten(), at::tensor({0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0}));

        const at::Tensor finite_rows = at::tensor({0, 4, 5});
        const at::Tensor standardized = at::empty({6, width});
        StandardizeRows(rows, standardization, standardized);
        expect_equal(standardized.index({finite_rows}),
                     (input.to(at::kFloat) - standardization.mean).index({finite_rows}) / 2);

        faults.zero_();
        AddResiduals(rows, standardization, residuals);
        expect_equal(output.index({finite_rows}),
                     (input.to(at::kFloat) + 2 * residuals).index({finite_rows}));
        expect_equal(faults.flatten(), at::tensor({0, 0, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0}));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, RowKernelTest,
                         testing::Values(HWY_AVX3_DL, HWY_AVX3, HWY_AVX2, HWY_SSE2),
                         [](const auto& test) { return hwy::TargetName(test.param); });

TEST(HalfConversionTest, MatchesLibTorchForEveryValue) {
  const at::Tensor halves = at::arange(-32768, 32768, at::kInt).to(at::kShort).view(at::kHalf);
  const at::Tensor actual = at::tensor(
      ToFloats(DType::kFloat16, {static_cast<const char*>(halves.data_ptr()), halves.nbytes()}));
  EXPECT_TRUE(actual.allclose(halves.to(at::kFloat), 0, 0, /*equal_nan=*/true));
  EXPECT_TRUE(actual.signbit().equal(halves.signbit()));
}

at::Tensor CreateCounters(const at::Tensor& keys, const at::Tensor& row_indices) {
  return at::stack({keys.expand_as(keys + row_indices), row_indices.expand_as(keys + row_indices)},
                   1);
}

at::Tensor GenerateTriangularNoise(const at::Tensor& counters, int64_t width) {
  const at::Tensor noise = at::zeros({counters.size(0), width});
  const at::Tensor ones = at::ones({counters.size(0), 1});
  ScaleAndAddRowNoise(counters, ones, ones, noise);
  return noise;
}

// Each limit is about five standard errors, or more for a maximum over many pairs.
TEST(RowNoiseTest, HasExpectedDistribution) {
  const at::Tensor counters = CreateCounters(at::full({1}, 7, at::kLong), at::arange(1024));
  const at::Tensor normal = GenerateHashedRowNoise(counters, 512).to(at::kDouble).flatten();
  const at::Tensor triangular = GenerateTriangularNoise(counters, 512).to(at::kDouble).flatten();
  const auto count = static_cast<double>(normal.numel());
  const auto expect_frequency = [&](const at::Tensor& mask, double probability) {
    EXPECT_NEAR(mask.sum().item<double>(), count * probability, 5 * std::sqrt(count * probability));
  };
  for (const double sign : {-1, 1}) {
    for (const double limit : {0.0, 0.5, 1.0, 2.0, 2.3, 3.0, 3.7}) {
      expect_frequency(normal * sign > limit, std::erfc(limit / std::sqrt(2)) / 2);
      expect_frequency(triangular * sign > limit,
                       std::pow(std::max(0.0, 1 - limit / std::sqrt(6)), 2) / 2);
    }
  }
  for (const auto& [noise, kurtosis] : {std::pair{normal, 3.0}, {triangular, 2.4}}) {
    EXPECT_NEAR(noise.mean().item<double>(), 0, 0.007);
    EXPECT_NEAR(noise.square().mean().item<double>(), 1, 0.01);
    EXPECT_NEAR(noise.pow(4).mean().item<double>(), kurtosis, 0.07);
  }
}

TEST(RowNoiseTest, IsIndependentBetweenColumnsRowsKeysAndDistributions) {
  constexpr int64_t kSampleCount = 4096;
  const auto expect_independent_rows = [](const at::Tensor& variables) {
    for (const at::Tensor& values : {variables, variables.square()}) {
      EXPECT_LT(at::corrcoef(values).fill_diagonal_(0).abs().max().item<double>(),
                5.5 / std::sqrt(kSampleCount));
    }
  };
  const at::Tensor zero = at::zeros({1}, at::kLong);
  for (const bool varies_key : {false, true}) {
    const auto generate_noise = [&](int64_t row_count, int64_t width, int64_t axis) {
      const at::Tensor counters = varies_key ? CreateCounters(at::arange(row_count), zero)
                                             : CreateCounters(zero, at::arange(row_count));
      return at::cat(
          {GenerateHashedRowNoise(counters, width), GenerateTriangularNoise(counters, width)},
          axis);
    };
    expect_independent_rows(generate_noise(48, kSampleCount, 0));
    expect_independent_rows(generate_noise(kSampleCount, 48, 1).t());
  }
}

}  // namespace
}  // namespace slideaug
