#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/types/span.h"

// Including CLI11 would add seconds to the compilation of every command.
namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}  // namespace CLI

namespace slideaug {

// The names of the flags on a command line. A command uses it to reject the flags that its input,
// its model or the value of another flag makes inapplicable.
class GivenFlags {
 public:
  GivenFlags() = default;
  // `command` must have been parsed.
  explicit GivenFlags(const CLI::App& command);

  bool ContainsAny(absl::Span<const std::string_view> flag_names) const;

  // Fails if any of `flag_names` was given. `condition` completes the sentence "--alpha applies
  // only ...", as in "to the view 'style'; got the view 'hed'".
  absl::Status RejectFlags(absl::Span<const std::string_view> flag_names,
                           std::string_view condition) const;

 private:
  std::set<std::string, std::less<>> names_;
};

}  // namespace slideaug
