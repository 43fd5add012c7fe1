#include "client/command_line/given_flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <vector>

#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace slideaug {

GivenFlags::GivenFlags(const CLI::App& command) {
  for (const CLI::Option* flag : command.parse_order()) names_.insert(flag->get_name());
}

bool GivenFlags::ContainsAny(absl::Span<const std::string_view> flag_names) const {
  return std::ranges::any_of(flag_names,
                             [&](std::string_view name) { return names_.contains(name); });
}

absl::Status GivenFlags::RejectFlags(absl::Span<const std::string_view> flag_names,
                                     std::string_view condition) const {
  std::vector<std::string_view> given_names(flag_names.begin(), flag_names.end());
  std::erase_if(given_names, [&](std::string_view name) { return !names_.contains(name); });
  if (given_names.empty()) return absl::OkStatus();
  const bool is_singular = given_names.size() == 1;
  return MakeInvalidArgumentError(absl::StrJoin(given_names, ", "),
                                  is_singular ? " applies only " : " apply only ", condition,
                                  is_singular ? "; remove the flag" : "; remove the flags");
}

}  // namespace slideaug
