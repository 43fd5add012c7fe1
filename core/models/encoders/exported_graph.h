#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/models/encoders/exported_operators.h"

// Runs the graph of a torch.export archive through LibTorch's dispatcher, because LibTorch 2.14 has
// no runtime for such archives. The JSON follows torch._export.serde.schema. Errors are exceptions.

namespace slideaug {

// Maps the devices that an archive records to those on which it runs.
struct DeviceMapping {
  // Returns `target` for the export's device type. A GPU program may keep other tensors on the CPU
  // deliberately, so those stay there.
  c10::Device MapDevice(const nlohmann::json& device_record) const;

  std::string export_device_type;
  c10::Device target;
};

at::ScalarType ParseScalarType(const nlohmann::json& code);

// Immutable after construction, and therefore thread-safe.
class ExportedGraph {
 public:
  using Values = std::vector<c10::IValue>;

  ExportedGraph(const nlohmann::json& graph, const DeviceMapping& devices);

  // `inputs` are in the order of the graph's "inputs", and include the weights.
  Values Run(Values inputs) const;

 private:
  // Reads one argument from the registers, which hold the graph's named values.
  using ArgumentReader = std::function<c10::IValue(const Values& registers)>;

  struct Node {
    std::vector<ArgumentReader> arguments;
    StackOperation operation;
    std::vector<std::function<void(c10::IValue, Values& registers)>> result_writers;
    std::vector<size_t> expired_registers;  // Released after this node, to bound the memory.
  };

  class Parser;

  size_t register_count_ = 0;  // The inputs occupy the first registers.
  size_t input_count_ = 0;
  std::vector<Node> nodes_;
  std::vector<ArgumentReader> outputs_;
};

}  // namespace slideaug
