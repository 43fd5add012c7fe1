#pragma once

#include <string>

#include "core/api/view.h"

namespace slideaug::trainer {

// Lists the steps of `view` in plain words, each with its probability and all of its ranges.
std::string DescribeViewSteps(const View& view);

}  // namespace slideaug::trainer
