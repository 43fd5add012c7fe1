#include "client/command_line/common_flags.h"

#include <cstdlib>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "core/base/files.h"

namespace slideaug {
namespace {

constexpr double kMaxDurationSeconds = 2e6;
constexpr int64_t kMaxTokenFileBytes = 4096;
constexpr int64_t kMaxPemFileBytes = 1 << 24;

// `Duration` is absl::Duration or an optional of it.
template <typename Duration>
CLI::Option* AddSecondsOption(CLI::App& app, const std::string& name, Duration& duration,
                              const std::string& help, double min_seconds) {
  return app
      .add_option_function<double>(
          name, [&duration](double seconds) { duration = absl::Seconds(seconds); }, help)
      ->type_name("SECONDS")
      ->check(CLI::Range(min_seconds, kMaxDurationSeconds).description(""));
}

ClientOptions::Tls& EnableTls(ClientOptions& options) {
  return options.tls ? *options.tls : options.tls.emplace();
}

// The flag takes a path, enables TLS, and stores the file's contents in `field`.
CLI::Option* AddPemFileFlag(CLI::App& app, const std::string& name, ClientOptions& options,
                            std::string ClientOptions::Tls::* field, const std::string& help) {
  return app.add_option_function<std::string>(
      name,
      [name, &options, field](const std::string& path) {
        std::string contents = ReadFile(path, 0, kMaxPemFileBytes).value_or("");
        if (!contents.contains("-----BEGIN"))
          throw CLI::ValidationError(name + " must be a readable PEM file; got '" + path + "'");
        EnableTls(options).*field = std::move(contents);
      },
      help);
}

}  // namespace

CLI::Option* AddDurationFlag(CLI::App& app, const std::string& name, absl::Duration& duration,
                             const std::string& help, double min_seconds) {
  return AddSecondsOption(app, name, duration, help, min_seconds)
      ->default_str(absl::StrCat(absl::ToDoubleSeconds(duration)));
}

CLI::Option* AddDurationFlag(CLI::App& app, const std::string& name,
                             std::optional<absl::Duration>& duration, const std::string& help,
                             double min_seconds) {
  return AddSecondsOption(app, name, duration, help, min_seconds);
}

CLI::Option* AddListFlag(CLI::App& app, const std::string& name, std::vector<std::string>& values,
                         const std::string& help) {
  return app.add_option(name, values, help)->delimiter(',')->allow_extra_args(false);
}

std::vector<CLI::Option*> AddDeviceFlags(CLI::App& app, std::string& device, int& thread_count) {
  return {AddFlagWithDefault(app, "--device", device,
                             "Device to compute on: cpu, cuda, cuda:N, or auto for the first GPU "
                             "if there is one and otherwise the CPU"),
          app.add_option("--threads", thread_count, "Number of CPU threads; default: all cores")
              ->check(CLI::Range(1, 1024))};
}

CLI::Option* AddOverwriteFlag(CLI::App& app, bool& overwrite) {
  return app.add_flag("--overwrite", overwrite,
                      "Replace existing output files that the same command did not write");
}

CLI::Option* AddTokenFlag(CLI::App& app, std::string& token) {
  // No flag takes the token itself, because other users can read a process's command line.
  const char* environment_token = std::getenv("SLIDEAUG_TOKEN");  // NOLINT(concurrency-mt-unsafe)
  token = absl::StripAsciiWhitespace(absl::NullSafeStringView(environment_token));
  return app.add_option_function<std::string>(
      "--token-file",
      [&token](const std::string& path) {
        token = absl::StripAsciiWhitespace(ReadFile(path, 0, kMaxTokenFileBytes).value_or(""));
        if (token.empty()) {
          throw CLI::ValidationError(
              "--token-file must be a readable file that contains a token; got '" + path + "'");
        }
      },
      "File that contains the secret token with which clients authenticate to the server; by "
      "default the token is read from the environment variable SLIDEAUG_TOKEN");
}

void AddClientFlags(CLI::App& app, ClientOptions& options) {
  using Tls = ClientOptions::Tls;
  const size_t first_flag_index = app.get_options().size();
  AddDurationFlag(app, "--timeout", options.stall_timeout,
                  "Fail a call that makes no progress for this long");
  AddDurationFlag(
      app, "--retry-for", options.retry_for,
      "How long to retry while the server is unreachable or overloaded; 0 disables retries",
      /*min_seconds=*/0);
  AddTokenFlag(app, options.token);
  app.add_flag_callback(
      "--tls", [&options] { EnableTls(options); },
      "Connect with TLS, and trust the system's certificate authorities");
  AddPemFileFlag(app, "--tls-ca", options, &Tls::authority,
                 "Connect with TLS, and trust the certificate authority in this PEM file");
  CLI::Option* certificate_flag =
      AddPemFileFlag(app, "--tls-cert", options, &Tls::certificate,
                     "PEM file with the client certificate, for a server that requires one");
  CLI::Option* key_flag = AddPemFileFlag(app, "--tls-key", options, &Tls::key,
                                         "PEM file with the private key of --tls-cert");
  certificate_flag->needs(key_flag);
  key_flag->needs(certificate_flag);
  app.add_option_function<std::string>(
      "--tls-name", [&options](const std::string& name) { EnableTls(options).server_name = name; },
      "Host name to expect in the server's certificate; default: the host in --server");
  for (CLI::Option* flag : app.get_options() | std::views::drop(first_flag_index))
    flag->needs("--server");
  // This also applies to a server in the command's own process.
  app.add_flag_callback(
      "--no-shared-memory", [&options] { options.shared_memory = false; },
      "Send all data in gRPC messages, even to a server on this host");
}

}  // namespace slideaug
