#include "core/models/encoders/exported_operators.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <re2/re2.h>

#include <cmath>
#include <map>
#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace slideaug {
namespace {

using Stack = std::vector<c10::IValue>;

// Applies the conversions that Python's operator bindings apply implicitly.
c10::IValue ConvertToType(c10::IValue value, const c10::TypePtr& type) {
  if (value.isNone()) return value;
  if (const auto optional_type = type->cast<c10::OptionalType>())
    return ConvertToType(std::move(value), optional_type->getElementType());
  if (const auto list_type = type->cast<c10::ListType>()) {
    c10::impl::GenericList list(list_type->getElementType());
    for (c10::IValue element : value.isList() ? value.toListRef().vec() : Stack{value})
      list.push_back(ConvertToType(std::move(element), list_type->getElementType()));
    return list;
  }
  if (type->kind() == c10::TypeKind::TensorType && !value.isTensor())
    return at::native::wrapped_scalar_tensor(value.toScalar());
  if (type->kind() == c10::TypeKind::FloatType) return value.toScalar().toDouble();
  return value;
}

StackOperation BindDispatcherOperator(const c10::OperatorHandle& handle,
                                      const std::vector<std::string>& argument_names) {
  const c10::FunctionSchema& schema = handle.schema();
  std::vector<int> positions;
  for (const std::string& name : argument_names) {
    const std::optional<int> position = schema.argumentIndexWithName(name);
    if (!position) ThrowUnsupportedFeature(absl::StrCat("argument ", name, " of ", schema.name()));
    positions.push_back(*position);
  }
  Stack defaults;
  for (const c10::Argument& argument : schema.arguments())
    defaults.push_back(argument.default_value().value_or(c10::IValue()));
  return [handle, positions, defaults](Stack& stack) {
    Stack arguments = defaults;
    for (size_t i = 0; i < positions.size(); ++i) {
      arguments[positions[i]] =
          ConvertToType(std::move(stack[i]), handle.schema().arguments()[positions[i]].type());
    }
    stack = std::move(arguments);
    handle.callBoxed(stack);
  };
}

// Python arithmetic on sizes. A double represents every tensor size exactly.
struct SizeFunction {
  enum ResultType : uint8_t { kLikeArguments, kInt, kFloat, kBool };

  ResultType result_type;
  double (*compute)(double left, double right);  // A unary function ignores `right`.
};

const std::map<std::string, SizeFunction>& GetSizeFunctions() {
  using enum SizeFunction::ResultType;
  // clang-format off
  static const std::map<std::string, SizeFunction> functions = {
      {"_operator.add", {kLikeArguments, [](double x, double y) { return x + y; }}},
      {"_operator.sub", {kLikeArguments, [](double x, double y) { return x - y; }}},
      {"_operator.mul", {kLikeArguments, [](double x, double y) { return x * y; }}},
      {"_operator.floordiv", {kLikeArguments, [](double x, double y) { return std::floor(x / y); }}},
      {"_operator.mod", {kLikeArguments, [](double x, double y) { return x - y * std::floor(x / y); }}},
      {"_operator.pow", {kLikeArguments, [](double x, double y) { return std::pow(x, y); }}},
      {"_operator.neg", {kLikeArguments, [](double x, double) { return -x; }}},
      {"_operator.truediv", {kFloat, [](double x, double y) { return x / y; }}},
      {"_operator.eq", {kBool, [](double x, double y) -> double { return x == y; }}},
      {"_operator.ne", {kBool, [](double x, double y) -> double { return x != y; }}},
      {"_operator.lt", {kBool, [](double x, double y) -> double { return x < y; }}},
      {"_operator.le", {kBool, [](double x, double y) -> double { return x <= y; }}},
      {"_operator.gt", {kBool, [](double x, double y) -> double { return x > y; }}},
      {"_operator.ge", {kBool, [](double x, double y) -> double { return x >= y; }}},
      {"math.trunc", {kInt, [](double x, double) { return std::trunc(x); }}},
      {"torch.sym_int", {kInt, [](double x, double) { return std::trunc(x); }}},
      {"torch.sym_float", {kFloat, [](double x, double) { return x; }}},
      {"torch.sym_not", {kBool, [](double x, double) -> double { return x == 0; }}},
      {"torch.sym_max", {kLikeArguments, [](double x, double y) { return std::max(x, y); }}},
      {"torch.sym_min", {kLikeArguments, [](double x, double y) { return std::min(x, y); }}},
  };
  // clang-format on
  return functions;
}

void CallSizeFunction(const SizeFunction& function, Stack& stack) {
  const c10::Scalar left = stack.at(0).toScalar();
  const c10::Scalar right = stack.back().toScalar();
  const double result = function.compute(left.toDouble(), right.toDouble());
  using enum SizeFunction::ResultType;
  if (function.result_type == kBool) {
    stack = {result != 0};
  } else if (function.result_type == kFloat ||
             (function.result_type == kLikeArguments &&
              (left.isFloatingPoint() || right.isFloatingPoint()))) {
    stack = {result};
  } else {
    stack = {c10::Scalar(result).toLong()};  // Throws after a division by zero.
  }
}

}  // namespace

void ThrowUnsupportedFeature(const std::string& feature) {
  throw std::invalid_argument(absl::StrCat("the exported program uses ", feature,
                                           ", which is not supported; compile it with "
                                           "torch._inductor.aoti_compile_and_package"));
}

StackOperation BindOperator(const std::string& target,
                            const std::vector<std::string>& argument_names) {
  if (const auto found = GetSizeFunctions().find(target); found != GetSizeFunctions().end())
    return std::bind_front(CallSizeFunction, found->second);
  static const RE2 dispatcher_target(R"(torch\.ops\.(\w+)\.(\w+)\.(\w+))");
  std::string library;
  std::string name;
  std::string overload;
  if (RE2::FullMatch(target, dispatcher_target, &library, &name, &overload)) {
    const std::optional<c10::OperatorHandle> handle = c10::Dispatcher::singleton().findSchema(
        {absl::StrCat(library, "::", name), overload == "default" ? "" : overload});
    if (handle) return BindDispatcherOperator(*handle, argument_names);
  }
  ThrowUnsupportedFeature("the operator " + target);
}

}  // namespace slideaug
