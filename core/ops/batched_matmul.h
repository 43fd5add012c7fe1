#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace slideaug {

// Multiplies a batch of small float32 matrices by constant weights on the calling thread. oneDNN's
// matmul takes 1.2 to 1.5 times as long at these sizes.
// Thread-safe.
class BatchedMatmul {
 public:
  static constexpr int64_t kWidthMultiple = 8;

  struct Shape {
    int64_t matrix_count;
    int64_t input_width;
    int64_t output_width;  // A multiple of kWidthMultiple.
  };

  // Dense row-major matrices that start `stride` floats apart.
  template <typename Float>
  struct Matrices {
    Float* data;
    int64_t stride;
  };

  // Returns 16 for a CPU with AVX-512, and otherwise 8.
  static int GetNativeLaneCount();

  // `weights` is (matrix_count, input_width, output_width). Every CPU can run either `lane_count`.
  BatchedMatmul(std::span<const float> weights, Shape shape, int lane_count = GetNativeLaneCount());

  // Each row of the result depends only on that row of the input. `output.data` must be aligned to
  // 64 bytes, and `output.stride` a multiple of 16, or of 8 if `output_width` is not a multiple
  // of 16.
  void Multiply(Matrices<const float> input, Matrices<float> output, int64_t row_count) const;

 private:
  struct alignas(64) CacheLine {
    float values[16];  // NOLINT(modernize-avoid-c-arrays)
  };

  Shape shape_;
  int lane_count_;
  int64_t panel_width_;
  // (matrix, panel of output columns, input column, column of the panel)
  std::vector<CacheLine> packed_weights_;
};

}  // namespace slideaug
