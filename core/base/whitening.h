#pragma once

#include <cstdint>
#include <vector>

namespace slideaug {

// A linear map that attenuates the directions in which features vary between sites or views. For a
// row x, with z = (x - mean) / scale, the whitened row is
//
//   x + scale * (((z axes^T) * (gains - 1)) axes).
//
// It has the units of x, so a classifier standardises it with the statistics of the original rows.
struct Whitening {
  int64_t GetWidth() const { return static_cast<int64_t>(mean.size()); }
  int64_t GetRank() const { return static_cast<int64_t>(gains.size()); }

  std::vector<float> mean;   // (width)
  std::vector<float> scale;  // (width)
  std::vector<float> axes;   // (rank, width) in row-major order. The rows are orthonormal.
  std::vector<float> gains;  // (rank), each positive.
};

}  // namespace slideaug
