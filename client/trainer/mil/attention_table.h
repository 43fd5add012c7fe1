#pragma once

#include <span>
#include <string>

#include "client/trainer/mil/bag_store.h"
#include "core/runtime/tensors.h"

namespace slideaug::trainer {

// Returns a CSV table of the coordinates and attention weights of each row of `bag`.
// `attention_weights` is MilNetwork::Output::attention.
std::string FormatAttentionTable(const LoadedBag& bag, const at::Tensor& attention_weights,
                                 std::span<const std::string> classes);

}  // namespace slideaug::trainer
