#pragma once

#include "core/base/files.h"

namespace slideaug {

// A ResNet with two blocks. Its weights are random, which suffices to compare two execution paths.
Path WriteSmallResNet();

}  // namespace slideaug
