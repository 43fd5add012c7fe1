#include "client/command_line/program.h"

#include <malloc.h>

#include <algorithm>
#include <iostream>
#include <string_view>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace slideaug {
namespace {

std::string QuoteForShell(std::string_view argument) {
  const auto is_literal = [](char character) {
    return absl::ascii_isalnum(character) || std::string_view("%+,-./:=@_").contains(character);
  };
  if (!argument.empty() && std::ranges::all_of(argument, is_literal)) return std::string(argument);
  return absl::StrCat("'", absl::StrReplaceAll(argument, {{"'", R"('\'')"}}), "'");
}

}  // namespace

Program::Program(const std::string& name, const std::string& description)
    : app_(description, name) {
  app_.set_version_flag("--version", SLIDEAUG_VERSION);
  app_.require_subcommand(1);
  // A footer is an example command, which must stay on one line so that it can be pasted.
  app_.get_formatter()->enable_footer_formatting(false);
}

void Program::ValidateNoEmptyValues(const CLI::App& command) {
  for (const CLI::Option* flag : command.parse_order()) {
    if (std::ranges::all_of(flag->results(), &std::string::empty))
      throw CLI::ValidationError(flag->get_name() + " must not be empty");
  }
}

int Program::Run(int argc, char** argv) {
  // With the default thresholds, glibc returns each freed chunk buffer to the kernel, so every new
  // chunk causes page faults.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kWarning);
  command_line_ = app_.get_name();
  for (int index = 1; index < argc; ++index)
    absl::StrAppend(&command_line_, " ", QuoteForShell(argv[index]));
  CLI11_PARSE(app_, argc, argv);
  if (command_status_.ok()) return 0;
  std::cerr << app_.get_name() << ": " << command_status_.message() << '\n';
  return 1;
}

}  // namespace slideaug
