#include "core/models/encoders/exported_graph.h"

#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "absl/strings/str_cat.h"

namespace slideaug {
namespace {

using Json = nlohmann::json;

// The archive numbers each enumeration from 1, in the order of `values`.
template <typename Enum>
Enum ParseEnum(const Json& code, std::string_view name, std::initializer_list<Enum> values) {
  const auto index = code.get<size_t>() - 1;
  if (index >= values.size()) ThrowUnsupportedFeature(absl::StrCat(name, " ", code.dump()));
  return values.begin()[index];
}

// A union in the schema is an object with one key.
std::pair<std::string, const Json&> UnpackUnion(const Json& value) {
  TORCH_CHECK(value.is_object() && value.size() == 1, "malformed argument in the exported graph");
  return {value.begin().key(), value.begin().value()};
}

}  // namespace

c10::Device DeviceMapping::MapDevice(const Json& device_record) const {
  return device_record.at("type") == export_device_type ? target : c10::Device(c10::kCPU);
}

at::ScalarType ParseScalarType(const Json& code) {
  return ParseEnum(
      code, "the scalar type",
      {at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kHalf, at::kFloat, at::kDouble,
       at::kComplexHalf, at::kComplexFloat, at::kComplexDouble, at::kBool, at::kBFloat16});
}

class ExportedGraph::Parser {
 public:
  Parser(ExportedGraph& graph, const DeviceMapping& devices) : graph_(graph), devices_(devices) {}

  void ParseGraph(const Json& graph) {
    for (const Json& input : graph.at("inputs")) {
      const auto [kind, value] = UnpackUnion(input);
      // A constant input has no name, but still occupies a position.
      AllocateRegister(value.is_object() ? GetValueName(value) : "");
    }
    graph_.input_count_ = graph_.register_count_;
    for (const Json& node : graph.at("nodes")) graph_.nodes_.push_back(ParseNode(node));
    for (const Json& output : graph.at("outputs")) graph_.outputs_.push_back(ParseArgument(output));
    for (const auto& [register_index, node_index] : std::views::enumerate(last_node_indices_)) {
      if (node_index < graph_.nodes_.size())
        graph_.nodes_[node_index].expired_registers.push_back(register_index);
    }
  }

 private:
  using ResultWriter = std::function<void(c10::IValue, Values&)>;

  static std::string GetValueName(const Json& value) {
    return value.value("name", value.value("as_name", ""));
  }

  static ArgumentReader MakeConstant(c10::IValue value) {
    return [value = std::move(value)](const Values& /*registers*/) { return value; };
  }

  size_t AllocateRegister(const std::string& name) {
    last_node_indices_.push_back(graph_.nodes_.size());
    return register_indices_[name] = graph_.register_count_++;
  }

  ArgumentReader ReadRegister(const std::string& name) {
    const auto found = register_indices_.find(name);
    TORCH_CHECK(found != register_indices_.end(), "the exported graph does not define ", name);
    last_node_indices_[found->second] = graph_.nodes_.size();
    return [index = found->second](const Values& registers) { return registers[index]; };
  }

  ArgumentReader ParseArgument(const Json& argument) {
    const auto [kind, value] = UnpackUnion(argument);
    return ParseValue(kind, value);
  }

  ArgumentReader ParseValue(const std::string& kind, const Json& value) {
    if (value.is_array()) return ParseList(kind, value);
    if (kind == "as_none") return MakeConstant({});
    if (kind == "as_name") return ReadRegister(value.get<std::string>());
    if (kind == "as_tensor") return ReadRegister(GetValueName(value));
    if (kind == "as_optional_tensor" || kind.starts_with("as_sym_")) return ParseArgument(value);
    if (kind == "as_bool") return MakeConstant(value.get<bool>());
    if (kind == "as_int") return MakeConstant(value.get<int64_t>());
    if (kind == "as_string") return MakeConstant(value.get<std::string>());
    if (kind == "as_device") return MakeConstant(devices_.MapDevice(value));
    if (kind == "as_scalar_type") return MakeConstant(ParseScalarType(value));
    // Infinity and NaN are stored as strings.
    if (kind == "as_float")
      return MakeConstant(value.is_string() ? std::stod(value.get<std::string>())
                                            : value.get<double>());
    if (kind == "as_memory_format") {
      using enum at::MemoryFormat;
      return MakeConstant(ParseEnum(value, "the memory format",
                                    {Contiguous, ChannelsLast, ChannelsLast3d, Preserve}));
    }
    constexpr int kStridedLayoutCode = 7;
    if (kind == "as_layout" && value == kStridedLayoutCode) return MakeConstant(at::kStrided);
    ThrowUnsupportedFeature("an argument of kind " + kind);
  }

  // The kind of a list is the plural of its elements' kind.
  ArgumentReader ParseList(const std::string& kind, const Json& elements) {
    std::vector<ArgumentReader> readers;
    for (const Json& element : elements)
      readers.push_back(ParseValue(kind.substr(0, kind.size() - 1), element));
    return [readers](const Values& registers) {
      c10::impl::GenericList list(c10::AnyType::get());
      for (const ArgumentReader& read : readers) list.push_back(read(registers));
      return list;
    };
  }

  ResultWriter ParseResult(const Json& value) {
    if (value.is_array()) {
      std::vector<ResultWriter> writers;
      for (const Json& element : value) writers.push_back(ParseResult(element));
      return [writers](const c10::IValue& list, Values& registers) {
        for (const auto& [index, write] : std::views::enumerate(writers))
          write(list.toListRef().at(index), registers);
      };
    }
    const size_t index = AllocateRegister(value.is_object() ? GetValueName(value) : "");
    return [index](c10::IValue result, Values& registers) { registers[index] = std::move(result); };
  }

  Node ParseNode(const Json& record) {
    Node node;
    std::vector<std::string> argument_names;
    std::vector<ExportedGraph> subgraphs;
    for (const Json& input : record.at("inputs")) {
      if (const Json& argument = input.at("arg"); argument.contains("as_graph")) {
        subgraphs.emplace_back(argument.at("as_graph").at("graph"), devices_);
      } else {
        node.arguments.push_back(ParseArgument(argument));
        argument_names.push_back(input.at("name"));
      }
    }
    node.operation = subgraphs.empty() ? BindOperator(record.at("target"), argument_names)
                                       : BindHigherOrderOperator(record, std::move(subgraphs));
    for (const Json& output : record.at("outputs"))
      node.result_writers.push_back(ParseResult(UnpackUnion(output).second));
    return node;
  }

  static StackOperation BindHigherOrderOperator(const Json& record,
                                                std::vector<ExportedGraph> subgraphs) {
    const std::string target = record.at("target");
    if (target == "torch.ops.higher_order.cond") {
      return [subgraphs = std::move(subgraphs)](Values& stack) {
        const c10::IValue& predicate = stack.at(0);
        const bool is_true =
            predicate.isTensor() ? predicate.toTensor().is_nonzero() : predicate.toBool();
        stack = subgraphs.at(is_true ? 0 : 1).Run(stack.at(1).toListRef().vec());
      };
    }
    // Gradients and autocast are already disabled, so these regions only call their subgraph.
    const bool disables_autocast = target == "torch.ops.higher_order.wrap_with_autocast" &&
                                   record.at("inputs").at(2).at("arg").at("as_bool") == false;
    if (!disables_autocast && target != "torch.ops.higher_order.wrap_with_set_grad_enabled")
      ThrowUnsupportedFeature("the operator " + target);
    return [subgraph = std::move(subgraphs[0])](Values& stack) {
      // The region's options precede the subgraph's inputs.
      const size_t option_count = stack.size() - subgraph.input_count_;
      stack = subgraph.Run(stack | std::views::drop(option_count) | std::ranges::to<Values>());
    };
  }

  ExportedGraph& graph_;
  const DeviceMapping& devices_;
  std::map<std::string, size_t> register_indices_;
  std::vector<size_t> last_node_indices_;  // For each register, the last node that uses it.
};

ExportedGraph::ExportedGraph(const Json& graph, const DeviceMapping& devices) {
  Parser(*this, devices).ParseGraph(graph);
}

ExportedGraph::Values ExportedGraph::Run(Values inputs) const {
  TORCH_CHECK(inputs.size() == input_count_, "the exported graph expects ", input_count_,
              " inputs; got ", inputs.size());
  Values registers = std::move(inputs);
  registers.resize(register_count_);
  const auto read_arguments = [&](const std::vector<ArgumentReader>& readers) {
    return readers |
           std::views::transform([&](const ArgumentReader& read) { return read(registers); }) |
           std::ranges::to<Values>();
  };
  for (const Node& node : nodes_) {
    Values stack = read_arguments(node.arguments);
    node.operation(stack);
    // An operator that returns nothing may still have a recorded output.
    for (auto [write, result] : std::views::zip(node.result_writers, stack))
      write(std::move(result), registers);
    for (const size_t index : node.expired_registers) registers[index] = {};
  }
  return read_arguments(outputs_);
}

}  // namespace slideaug
