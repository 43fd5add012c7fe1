#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <vector>

// The operators that a node of an exported graph can call. Errors are exceptions.

namespace slideaug {

// Replaces a node's arguments on the stack with its results.
using StackOperation = std::function<void(std::vector<c10::IValue>& stack)>;

// `target` is a dispatcher operator such as "torch.ops.aten.add.Tensor", or a Python function on
// symbolic sizes such as "_operator.mul". `argument_names` are those that the node passes, in
// order.
StackOperation BindOperator(const std::string& target,
                            const std::vector<std::string>& argument_names);

[[noreturn]] void ThrowUnsupportedFeature(const std::string& feature);

}  // namespace slideaug
