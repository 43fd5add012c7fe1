#pragma once

#include <string>
#include <vector>

namespace slideaug {

// The user's settings for an encoder. If set, the fields after `name` override its preprocessing.
struct EncoderConfig {
  std::string name;  // See core/api/encoder_names.h.
  int input_size = 0;
  std::vector<float> mean;
  std::vector<float> stddev;
};

}  // namespace slideaug
