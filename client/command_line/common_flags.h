#pragma once

#include <CLI/CLI.hpp>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "client/cpp/client.h"

// Flag helpers for both slideaug and slideaug-trainer. Every bound variable must outlive `app`.

namespace slideaug {

// The help text shows the current `value` as the default.
template <typename Value>
CLI::Option* AddFlagWithDefault(CLI::App& app, const std::string& name, Value& value,
                                const std::string& help) {
  return app.add_option(name, value, help)->capture_default_str();
}

// Accepts a key of `choices` and stores the mapped value.
template <typename Value>
CLI::Option* AddChoiceFlag(CLI::App& app, const std::string& name, Value& value,
                           const std::map<std::string, Value>& choices, const std::string& help) {
  return app
      .add_option_function<std::string>(
          name, [&value, choices](const std::string& key) { value = choices.at(key); }, help)
      ->check(CLI::IsMember(choices));
}

// Accepts a number of seconds. The help text shows the current `duration` as the default.
CLI::Option* AddDurationFlag(CLI::App& app, const std::string& name, absl::Duration& duration,
                             const std::string& help, double min_seconds = 0.001);

// Leaves `duration` unset if the flag is absent, so `help` must describe the default.
CLI::Option* AddDurationFlag(CLI::App& app, const std::string& name,
                             std::optional<absl::Duration>& duration, const std::string& help,
                             double min_seconds);

// Accepts comma-separated values, and may be repeated.
CLI::Option* AddListFlag(CLI::App& app, const std::string& name, std::vector<std::string>& values,
                         const std::string& help);

// Adds --device and --threads, and returns them in that order.
std::vector<CLI::Option*> AddDeviceFlags(CLI::App& app, std::string& device, int& thread_count);

// Adds --overwrite, which every command that writes files has.
CLI::Option* AddOverwriteFlag(CLI::App& app, bool& overwrite);

// Adds --token-file, and initialises `token` from the environment variable SLIDEAUG_TOKEN.
CLI::Option* AddTokenFlag(CLI::App& app, std::string& token);

// Adds the timeout, retry, token and TLS flags of a client. `app` must already have the flag
// --server, which each of them requires.
void AddClientFlags(CLI::App& app, ClientOptions& options);

}  // namespace slideaug
