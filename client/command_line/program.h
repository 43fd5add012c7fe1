#pragma once

#include <CLI/CLI.hpp>
#include <memory>
#include <string>

#include "client/command_line/given_flags.h"
#include "core/base/status.h"

namespace slideaug {

// A command-line program with subcommands.
class Program {
 public:
  Program(const std::string& name, const std::string& description);

  // Registers a subcommand. `add_flags` binds its flags to an Args object. If the user selects the
  // subcommand, `run_command` is called with that object and returns an absl::Status. If Args has a
  // member `given_flags` or `command_line`, it is set before that call.
  template <typename Args, typename CommandFunction>
  void AddCommand(const std::string& name, const std::string& description,
                  const std::string& example_arguments, void (*add_flags)(CLI::App&, Args&),
                  CommandFunction run_command) {
    const auto args = std::make_shared<Args>();
    CLI::App& command = *app_.add_subcommand(name, description);
    command.footer(absl::StrCat("Example: ", app_.get_name(), " ", name, " ", example_arguments));
    add_flags(command, *args);
    command.callback([this, &command, args, run_command] {
      ValidateNoEmptyValues(command);
      if constexpr (requires { args->given_flags; }) args->given_flags = GivenFlags(command);
      if constexpr (requires { args->command_line; }) args->command_line = command_line_;
      command_status_ = ConvertExceptionsToStatus(absl::StatusCode::kInternal,
                                                  [&] { return run_command(*args); });
    });
  }

  // Parses the command line, runs the selected subcommand and returns the exit code.
  int Run(int argc, char** argv);

  // The program's name and the arguments of Run, quoted for a POSIX shell.
  const std::string& command_line() const { return command_line_; }

 private:
  // Throws CLI::ValidationError. An empty value, typically from an unset shell variable, would
  // otherwise select the flag's default.
  static void ValidateNoEmptyValues(const CLI::App& command);

  CLI::App app_;
  std::string command_line_;
  absl::Status command_status_;
};

}  // namespace slideaug
