#include "core/ops/batched_matmul.h"

#include <ATen/CPUGeneratorImpl.h>

#include "core/runtime/aten.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

TEST(BatchedMatmulTest, MatchesLibTorchForEveryPanelWidthAndRowRemainder) {
  constexpr int64_t kMaxRowCount = 14;
  const at::Generator generator = at::detail::createCPUGenerator(0);
  const at::Tensor input = at::randn({3, kMaxRowCount, 13}, generator);
  for (const int lane_count : {8, 16}) {
    for (const int64_t output_width : {8, 16, 24, 32, 48, 80, 128}) {
      const at::Tensor weights = at::randn({3, 13, output_width}, generator);
      const BatchedMatmul matmul({weights.data_ptr<float>(), static_cast<size_t>(weights.numel())},
                                 {3, 13, output_width}, lane_count);
      for (int64_t row_count = 0; row_count <= kMaxRowCount; ++row_count) {
        const at::Tensor output = at::zeros({3, kMaxRowCount, output_width});
        matmul.Multiply({input.data_ptr<float>(), input.stride(0)},
                        {output.data_ptr<float>(), output.stride(0)}, row_count);
        const at::Tensor expected = input.bmm(weights);
        expected.slice(1, row_count).zero_();
        EXPECT_LT((output - expected).abs().max().item<float>(), 1e-5)
            << lane_count << " lanes, " << row_count << " x " << output_width;
      }
    }
  }
}

}  // namespace
}  // namespace slideaug
