#pragma once

namespace slideaug {

// The size of a pixel in micrometres, as a file records it.
struct Resolution {
  double x_mpp = 0;
  double y_mpp = 0;
};

}  // namespace slideaug
