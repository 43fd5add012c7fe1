#pragma once

#include "client/cpp/connection_pool.h"
#include "client/cpp/gpu.h"

namespace slideaug {

// Client::AugmentBag, for `bag.data` and `output` on `gpu`, or in host memory if that is null.
absl::StatusOr<v1::Accepted> AugmentBagInMemory(ConnectionPool& pool, BagView bag, void* output,
                                                BagOptions options, const Gpu* gpu);

}  // namespace slideaug
